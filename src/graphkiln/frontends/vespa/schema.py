"""Reads rank profiles from schemas and `.profile` files, with all that they inherit."""

from __future__ import annotations

import graphlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.blocks import Statement, statements
from graphkiln.frontends.vespa.profile import (
    PHASES,
    Feature,
    Function,
    OnnxModel,
    Profile,
    application_root,
    schema_folder,
)
from graphkiln.frontends.vespa.source import Span

_BUILT_IN_PROFILES = ("default", "unranked")
_HEADER = r"[\w-]++\s*+((?!inherits\s)[\w.-]++|)\s*+(?:inherits\s([\w.,\s-]+))?"
_FUNCTION = r"\w+\s+(?:inline\s+)?([\w@$]+)\s*(?:\(([\w@$,\s]*)\))?"


def read_profile(path: Path, name: str | None = None) -> Profile:
    schema = _Schema(Profile(application_root(path)))
    own = {_header(each)[0]: each for each in _profiles_in(path)}
    if home := _home_of(path) if own else path:
        schema.read(home)
    if own:
        for sibling in sorted(path.parent.glob("*.profile")):
            schema.profile_files.setdefault(sibling.stem, sibling)
    schema.profiles |= own
    choices = list(own or dict.fromkeys([*schema.profiles, *schema.profile_files]))
    if name is None and (len(choices) == 1 or "default" in choices):
        name = "default" if "default" in choices else choices[0]
    if name is None or not schema.find(name):
        problem = "has no rank profile" if not choices else "needs a profile's name" if name is None else ""
        listed = f"; choose from {', '.join(choices)}" if choices else ""
        raise ModelError(f"{path} {problem or f'has no rank profile {name!r}'}{listed}")
    schema.shared.update(schema.inherited(name))
    return schema.shared


def read_declarations(path: Path) -> Profile:
    """The fields, constants and models of a schema, which all its profiles share."""
    schema = _Schema(Profile(application_root(path)))
    schema.read(path)
    return schema.shared


@dataclass
class _Schema:
    shared: Profile
    profiles: dict[str, Statement] = field(default_factory=dict)
    profile_files: dict[str, Path] = field(default_factory=dict)

    def read(self, path: Path) -> None:
        """Read a schema and those that it inherits, so that the nearer definition wins."""
        lineage = [path]
        members: list[Statement] = []
        for file in lineage:
            for schema in statements(Span.read(file)):
                if schema.keyword not in ("schema", "search", "document"):
                    continue
                found = list(schema.block())
                documents = [each for each in found if each.keyword == "document"]
                members = [*found, *(part for each in documents for part in each.block()), *members]
                parents = [name for each in (schema, *documents) for name in _header(each)[1]]
                files = dict.fromkeys(file.with_name(f"{name}.sd") for name in parents)
                lineage += [parent for parent in files if parent.exists() and parent not in lineage]
                for extra in sorted((file.parent / _header(schema)[0]).rglob("*.profile")):
                    self.profile_files.setdefault(extra.stem, extra)
        for member in members:
            if member.keyword == "rank-profile":
                self.profiles[_header(member)[0]] = member
            else:
                _read_member(self.shared, member)

    def find(self, name: str) -> Statement | None:
        """A file is usually named after its profile, so the others are read only as a last resort."""
        for stem in sorted(self.profile_files, key=lambda stem: stem != name):
            if name in self.profiles:
                break
            for profile in _profiles_in(self.profile_files.pop(stem)):
                self.profiles.setdefault(_header(profile)[0], profile)
        return self.profiles.get(name)

    def inherited(self, name: str) -> Profile:
        parents: dict[str, list[str]] = {}
        pending = [name]
        while pending:
            if (child := pending.pop()) in parents:
                continue
            parents[child] = []
            for parent in _header(self.profiles[child])[1]:
                if parent != child and self.find(parent):
                    parents[child].append(parent)
                elif parent not in _BUILT_IN_PROFILES:
                    raise self.profiles[child].head.error(f"there is no other profile {parent!r} to inherit")
            pending += parents[child]
        try:
            order = list(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError as error:
            circle = ", ".join(error.args[1])
            raise self.profiles[name].head.error(f"profiles inherit in a circle: {circle}") from None
        merged: dict[str, Profile] = {}
        for each in order:
            merged[each] = _merge(self.profiles[each], [merged[parent] for parent in parents[each]])
        return merged[name]


def _merge(statement: Statement, parents: list[Profile]) -> Profile:
    own, merged = Profile(), Profile()
    for member in statement.block():
        _read_member(own, member)
    for parent in parents:
        for mine, theirs, overrides in zip(merged.tables[1:], parent.tables[1:], own.tables[1:], strict=True):
            for name, definition in theirs.items():
                if mine.get(name, definition) is not definition and name not in overrides:
                    raise statement.head.error(f"two inherited profiles define {name}")
        merged.update(parent)
    for name, feature in own.features.items():
        if not feature.type:  # it only sets the value of an inherited input
            own.features[name] = replace(feature, type=merged.features.get(name, feature).type)
    merged.update(own)
    return merged


def _profiles_in(path: Path) -> list[Statement]:
    return [each for each in statements(Span.read(path)) if each.keyword == "rank-profile"]


def _home_of(profile: Path) -> Path | None:
    """The schema that a `.profile` file belongs to: `schemas/doc.sd` for a file in `schemas/doc/`."""
    folders = (
        folder
        for folder in profile.absolute().parents
        if folder.parent.is_relative_to(schema_folder(profile))
    )
    return next(filter(Path.is_file, (folder.parent / f"{folder.name}.sd" for folder in folders)), None)


def _header(statement: Statement) -> tuple[str, list[str]]:
    found = statement.match(
        _HEADER, f"'{statement.keyword} NAME' or '{statement.keyword} NAME inherits A, B'"
    )
    return found[1], _names(found[2])


def _names(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def _read_member(profile: Profile, member: Statement) -> None:
    match member.keyword:
        case "field":
            name, type = member.match(r"field\s+([\w.]+)\s+type\s+(.+)", "'field NAME type TYPE'").groups()
            _add(profile, Feature(f"attribute({name})", type if type.startswith("tensor") else "double"))
        case "function" | "macro":
            name, parameters = member.match(_FUNCTION, "'function NAME(PARAMETERS)'").groups()
            profile.functions[name] = Function(_expression(member), tuple(_names(parameters)))
        case phase if phase in PHASES:
            if any(each.keyword == "expression" for each in member.block()):
                profile.phases[phase] = Function(_expression(member))
        case "inputs":
            for each in member.block():
                _add(profile, _declaration(each, "query"))
        case "constants":
            for each in member.block():
                _add(profile, _declaration(each, "constant"))
        case "constant":
            _add(profile, _declaration(member, "constant"))
        case "rank-properties":
            for each in member.block():
                if found := re.fullmatch(r'"?(?:query\((\w+)\)|\$(\w+))"?', each.head.text):
                    name = f"query({found[1] or found[2]})"
                    _add(profile, replace(profile.features.get(name, Feature(name, "")), value=each.value))
        case "onnx-model":
            profile.models[_header(member)[0]] = _onnx_model(member)


def _add(profile: Profile, feature: Feature) -> None:
    profile.features[feature.name] = feature


def _expression(owner: Statement) -> Span:
    texts = []
    for each in owner.block():
        if each.head.text == "expression":
            texts.append(each.value or each.body)
        elif each.value is None or not re.fullmatch(r"[a-z-]+", each.head.text):
            raise each.head.error(
                "unexpected text; an expression of several lines goes in 'expression { .. }'"
            )
    if len(texts) != 1 or texts[0] is None:
        raise owner.head.error(f"{owner.head.text} needs one expression")
    return texts[0]


def _declaration(statement: Statement, kind: str) -> Feature:
    pattern = (
        rf"(?:{kind}\s*\(\s*([\w.]+)\s*\)|(?:constant\s+)?(\w+))\s*(tensor[^)]*\)|double|float|long|string)?"
    )
    wrapped, bare, type = statement.match(pattern, f"'{kind}(NAME) TYPE', one to a line").groups()
    value = statement.value
    for part in statement.block() if statement.body else ():  # the older form, with a block
        if part.keyword == "type" and part.value:
            type = part.value.text
        elif part.keyword == "value":
            value = part.value or part.body
        elif part.value:
            value = part.head.part(part.head.start, part.value.end)
    if kind == "constant" and value is None:
        raise statement.head.error("a constant needs a value, or a file")
    return Feature(f"{kind}({wrapped or bare})", type if "tensor" in (type or "") else "double", value)


def _onnx_model(statement: Statement) -> OnnxModel:
    file, inputs, outputs = None, {}, {}
    for part in statement.block():
        name = part.head.text.removeprefix(part.keyword).strip().strip("\"'")
        if part.value and part.keyword == "file":
            file = part.value.text.strip("\"'")
        elif part.value and part.keyword == "input":
            inputs[name] = part.value
        elif part.value and part.keyword == "output":
            outputs[name] = part.value.text
    return OnnxModel(file or "", inputs, outputs)
