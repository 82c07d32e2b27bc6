"""Prints a syntax tree, bracketed so that Vespa's two parsers group it alike."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

import numpy as np

from graphkiln.frontends.vespa.language import syntax
from graphkiln.frontends.vespa.language.steps import Steps, finish
from graphkiln.frontends.vespa.language.syntax import Expression, Operation, ungrouped


def format_expression(node: Expression) -> str:
    return _Printer(" ").text(node)


def feature_name(node: Expression) -> str:
    """The text that a feature is looked up by, which has no spaces."""
    return _Printer("").text(node)


class _Printer:
    def __init__(self, space: str) -> None:
        self.space = space
        self.pieces: list[str] = []

    def text(self, node: Expression) -> str:
        finish(self.write([node]))
        return "".join(self.pieces)

    def write(self, parts: Iterable[str | Expression]) -> Steps[None]:
        for part in parts:
            if isinstance(part, str):
                self.pieces.append(part)
            else:
                yield self.write(self.parts(ungrouped(part)))

    def parts(self, node: Expression) -> list[str | Expression]:
        space = self.space
        match node:
            case syntax.Literal():
                return [node.text]
            case syntax.Call(name="switch", arguments=[subject, *cases, default]):
                pairs = zip(cases[::2], cases[1::2], strict=True)
                entries = self.listed(["case ", case, ": ", result] for case, result in pairs)
                return ["switch(", subject, ") { ", *entries, ", default: ", default, " }"]
            case syntax.Call():
                return [node.name, *(self.bracketed(node.arguments) if node.arguments else []), node.output]
            case Operation(operator="in", operands=[value, *items]):
                return [*_operand(value), " in [", *self.listed([item] for item in items), "]"]
            case Operation(operands=[operand]):
                return [node.operator, *_operand(operand)]
            case Operation(operands=[left, right]):
                is_chain = isinstance(left, Operation) and left.operator == node.operator in "+*"
                first = [left] if is_chain else _operand(left)
                return [*first, f"{space}{node.operator}{space}", *_operand(right)]
            case syntax.Group():
                return self.bracketed(node.items)
            case syntax.Lambda():
                return [f"f({','.join(node.parameters)})(", node.body, ")"]
            case syntax.Slice():
                tensor = [node.tensor] if isinstance(node.tensor, syntax.Call) else ["(", node.tensor, ")"]
                if not node.address[0][0]:
                    opening, closing = ("{", "}") if node.is_braced else ("[", "]")
                    return [*tensor, opening, *_index(node.address[0][1]), closing]
                return [*tensor, "{", *self.listed([f"{name}:", *_index(i)] for name, i in node.address), "}"]
            case syntax.Generate():
                return [f"{node.type}(", node.body, ")"]
            case syntax.Pattern():
                return [node.name + str(node.type).removeprefix("tensor")]
        assert isinstance(node, syntax.Cells)
        return [f"{node.type}:", *self.cells(node)]

    def cells(self, node: syntax.Cells) -> list[str | Expression]:
        cells, type = sorted(node.cells.items()), node.type
        if len(cells) == math.prod(type.shape) and not type.mapped:
            return ["[", *self.listed([cell] for _, cell in cells), "]"]

        def address(position: int) -> str:
            row, *indices = np.unravel_index(position, (len(node.addresses) or 1, *type.shape))
            labels = [*map(_label, node.addresses[row] if type.mapped else ()), *map(str, indices)]
            pairs = sorted(zip((*type.mapped, *type.names), labels, strict=True))
            return "{" + ",".join(map(":".join, pairs)) + "}:"

        return ["{", *self.listed([address(position), cell] for position, cell in cells), "}"]

    def bracketed(self, items: Iterable[Expression]) -> list[str | Expression]:
        return ["(", *self.listed([item] for item in items), ")"]

    def listed(self, entries: Iterable[Iterable[str | Expression]]) -> list[str | Expression]:
        return [part for entry in entries for part in (f",{self.space}", *entry)][1:]


def _label(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n") + '"'


def _operand(node: Expression) -> list[str | Expression]:
    inner = ungrouped(node)
    is_negative = isinstance(inner, syntax.Literal) and inner.text.startswith("-")
    return ["(", node, ")"] if is_negative or isinstance(inner, Operation) else [node]


def _index(node: Expression) -> list[str | Expression]:
    """Brackets tell a computed index from a label, so these ones stay."""
    return ["(", node, ")"] if isinstance(node, syntax.Group) else [node]
