"""Finds a rank profile in schemas and `.profile` files, and merges it with all that it inherits."""

from __future__ import annotations

import graphlib
import os
import re
from dataclasses import replace
from pathlib import Path

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.profiles.blocks import Statement, statements
from graphkiln.frontends.vespa.profiles.members import header, read_member
from graphkiln.frontends.vespa.profiles.paths import application_root, read_span, schema_folder
from graphkiln.frontends.vespa.profiles.profile import Profile

MAX_ANCESTORS = 256  # of a profile, each of which is merged with all its own

_BUILT_IN_PROFILES = ("default", "unranked")
_REFERENCE = re.compile(r"field\s+(\w+)\s+type\s+reference\s*<\s*(\w+)\s*>")
_IMPORT = re.compile(r"import\s+field\s+(\w+)\.([\w.]+)\s+as\s+(\w+)")


def read_profile(path: Path, name: str | None = None) -> Profile:
    """`path` is a schema, or a file of profiles."""
    schema = _Schema(application_root(path))
    if own := _profiles_in(path):
        if home := _home_of(path):
            schema.read(home)
        schema.add_profile_files(sorted(path.parent.glob("*.profile")))
        schema.profiles |= own
    else:
        schema.read(path)
    choices = list(own or dict.fromkeys([*schema.profiles, *schema.profile_files]))
    if not choices:
        raise ModelError(f"{path} has no rank profile")
    if name is None and len(choices) > 1 and "default" not in choices:
        raise ModelError(f"{path} needs a profile's name; choose from {', '.join(choices)}")
    if name is None:
        name = "default" if "default" in choices else choices[0]
    if not (isinstance(name, str) and schema.find(name)):
        raise ModelError(f"{path} has no rank profile {name!r}; choose from {', '.join(choices)}")
    schema.shared.update(schema.merged(name))
    return schema.shared


def read_declarations(path: Path) -> Profile:
    """The fields, constants and models of a schema, which all its profiles share."""
    schema = _Schema(application_root(path))
    schema.read(path)
    return schema.shared


class _Schema:
    def __init__(self, root: Path) -> None:
        self.shared = Profile(root)
        self.profiles: dict[str, Statement] = {}
        self.profile_files: dict[str, Path] = {}  # that are not yet read, by their stems

    def read(self, path: Path, *, with_imports: bool = True) -> None:
        """Read a schema and those that it inherits, so that the nearer definition wins."""
        lineage = [path]
        members: list[list[Statement]] = []
        for file in lineage:
            for schema in statements(read_span(file)):
                if schema.keyword not in ("schema", "search", "document"):
                    continue
                found = list(schema.block())
                documents = [each for each in found if each.keyword == "document"]
                members.append([*found, *(part for each in documents for part in each.block())])
                for name in (name for each in (schema, *documents) for name in header(each).parents):
                    if os.path.isfile(parent := file.with_name(f"{name}.sd")) and parent not in lineage:
                        lineage.append(parent)
                folder = file.parent / header(schema).name
                if folder.name != ".." and os.path.isdir(folder):
                    self.add_profile_files(sorted(folder.rglob("*.profile")))
        for member in (member for group in reversed(members) for member in group):
            if member.keyword == "rank-profile":
                self.profiles[header(member).name] = member
            else:
                read_member(self.shared, member)
        if with_imports:
            self._import_fields([member for group in members for member in group], path)

    def _import_fields(self, members: list[Statement], path: Path) -> None:
        """An imported field has the type that it has in the parent document's schema, if that is here."""
        heads = [member.head.text for member in members]
        parents = {found[1]: found[2] for found in map(_REFERENCE.fullmatch, heads) if found}
        for reference, field, name in (found.groups() for found in map(_IMPORT.fullmatch, heads) if found):
            if reference in parents and os.path.isfile(file := path.with_name(f"{parents[reference]}.sd")):
                (parent := _Schema(application_root(file))).read(file, with_imports=False)
                if feature := parent.shared.features.get(f"attribute({field})"):
                    self.shared.features[f"attribute({name})"] = replace(feature, name=f"attribute({name})")

    def add_profile_files(self, paths: list[Path]) -> None:
        for path in filter(os.path.isfile, paths):
            self.profile_files.setdefault(path.stem, path)

    def find(self, name: str) -> Statement | None:
        """A file is usually named after its profile, so the others are read only as a last resort."""
        while name not in self.profiles and self.profile_files:
            stem = name if name in self.profile_files else next(iter(self.profile_files))
            for found, profile in _profiles_in(self.profile_files.pop(stem)).items():
                self.profiles.setdefault(found, profile)
        return self.profiles.get(name)

    def merged(self, name: str) -> Profile:
        parents = self._ancestry(name)
        try:
            order = list(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError as error:
            circle = ", ".join(error.args[1])
            raise self.profiles[name].head.error(f"profiles inherit in a circle: {circle}") from None
        merged: dict[str, Profile] = {}
        for each in order:
            merged[each] = _merge(self.profiles[each], [merged[parent] for parent in parents[each]])
        return merged[name]

    def _ancestry(self, name: str) -> dict[str, list[str]]:
        """The parents of this profile, and of each that it descends from."""
        parents: dict[str, list[str]] = {}
        pending = [name]
        while pending:
            if (child := pending.pop()) in parents:
                continue
            if len(parents) > MAX_ANCESTORS:
                raise self.profiles[name].head.error(f"it has over the limit of {MAX_ANCESTORS} ancestors")
            parents[child] = []
            for parent in dict.fromkeys(header(self.profiles[child]).parents):
                if parent != child and self.find(parent):
                    parents[child].append(parent)
                elif parent not in _BUILT_IN_PROFILES:
                    raise self.profiles[child].head.error(f"there is no other profile {parent!r} to inherit")
            pending += parents[child]
        return parents


def _merge(statement: Statement, parents: list[Profile]) -> Profile:
    own, merged = Profile(), Profile()
    for member in statement.block():
        read_member(own, member)
    for parent in parents:
        if clashes := _clashes(merged, parent, own):
            raise statement.head.error(f"two inherited profiles define {clashes[0]}")
        merged.update(parent)
    for name, feature in own.features.items():
        if not feature.type:  # it only sets the value of an inherited input
            own.features[name] = replace(feature, type=merged.features.get(name, feature).type)
    merged.update(own)
    return merged


def _clashes(first: Profile, second: Profile, heir: Profile) -> list[str]:
    """What two parents define differently, and their heir does not settle."""
    names = []
    for table in ("functions", "phases", "models"):
        a, b, settled = (getattr(profile, table) for profile in (first, second, heir))
        names += [name for name in b if name in a and a[name] is not b[name] and name not in settled]
    return names


def _profiles_in(path: Path) -> dict[str, Statement]:
    return {header(each).name: each for each in statements(read_span(path)) if each.keyword == "rank-profile"}


def _home_of(profile: Path) -> Path | None:
    """The schema that a `.profile` file belongs to: `schemas/doc.sd` for a file in `schemas/doc/`."""
    for folder in profile.absolute().parents:
        home = folder.parent / f"{folder.name}.sd"
        if folder.parent.is_relative_to(schema_folder(profile)) and os.path.isfile(home):
            return home
    return None
