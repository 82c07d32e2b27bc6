"""Reads the statements inside a schema or a rank profile."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from graphkiln.frontends.vespa.language.spans import Span
from graphkiln.frontends.vespa.profiles.blocks import Statement
from graphkiln.frontends.vespa.profiles.profile import PHASES, Feature, Function, OnnxModel, Profile

_HEADER = r"[\w-]++\s*+((?!inherits\s)[\w.-]++|)\s*+(?:inherits\s([\w.,\s-]+))?"
_FUNCTION = r"\w+\s+(?:inline\s+)?([\w@$]+)\s*(?:\(([\w@$,\s]*)\))?"
_TYPE = r"tensor[^)]*\)|double|float|long|int|string"


class Header(NamedTuple):
    name: str
    parents: list[str]


def header(statement: Statement) -> Header:
    keyword = statement.keyword
    found = statement.match(_HEADER, f"'{keyword} NAME' or '{keyword} NAME inherits A, B'")
    return Header(found[1], _names(found[2]))


def _names(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def read_member(profile: Profile, member: Statement) -> None:
    """Add what a statement of a schema or a profile defines. One that has no bearing on scores is skipped."""
    match member.keyword:
        case "field":
            name, type = member.match(r"field\s+([\w.]+)\s+type\s+(.+)", "'field NAME type TYPE'").groups()
            scalar = Feature(f"attribute({name})", is_string=type == "string")
            _add(profile, replace(scalar, type=type) if type.startswith("tensor") else scalar)
        case "function" | "macro":
            name, parameters = member.match(_FUNCTION, "'function NAME(PARAMETERS)'").groups()
            profile.functions[name] = Function(_expression(member), tuple(_names(parameters)))
        case phase if phase in PHASES:
            if any(each.keyword == "expression" for each in member.block()):
                profile.phases[phase] = Function(_expression(member))
            for each in member.block():
                if each.value and each.keyword != "expression":
                    profile.settings[phase, each.keyword.removeprefix("total-")] = each.value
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
            profile.models[header(member).name] = _onnx_model(member)


def _add(profile: Profile, feature: Feature) -> None:
    profile.features[feature.name] = feature


def _expression(owner: Statement) -> Span:
    texts = []
    for each in owner.block():
        if each.head.text == "expression":
            texts.append(each.value or each.body)
        elif each.value is None or not re.fullmatch(r"[a-z-]+", each.head.text):
            raise each.head.error("unexpected text; several lines go in 'expression { .. }'")
    if len(texts) != 1 or texts[0] is None:
        raise owner.head.error(f"{owner.head.text} needs one expression")
    return texts[0]


def _declaration(statement: Statement, kind: str) -> Feature:
    """An input or a constant, which may be named as `query(q)`, or plainly as `q`."""
    pattern = rf"(?:{kind}\s*\(\s*([\w.]+)\s*\)|(?:constant\s+)?(\w++))\s*({_TYPE})?"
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
    return Feature(
        f"{kind}({wrapped or bare})", type if "tensor" in (type or "") else "double", value, type == "string"
    )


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
