"""Turns the text of a ranking expression into a syntax tree."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.language import syntax
from graphkiln.frontends.vespa.language.spans import Span
from graphkiln.frontends.vespa.language.syntax import Call, Expression, Literal, Operation, bare_name
from graphkiln.frontends.vespa.language.types import Type, written_dimensions

MAX_NESTING = 50_000
MAX_CHAIN = 100_000  # operators in a row, each of which is a level of the tree too

_MARK = re.compile(r"(?P<opening>[(\[{])|(?P<closing>[)\]}])|(?P<comma>,)|[-+*/%^<>=~&|]+")
_TRUTHS = {"true": 1.0, "false": 0.0}

_ESCAPE = re.compile(rb"\\(?:x([0-9A-Fa-f]{2})|(.))")
_CONTROLS = {b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t"}

_parsing: ContextVar[Span] = ContextVar("parsing")  # lark shares one transformer between all parses

Address = tuple[tuple[str, Expression], ...]


class _Written(NamedTuple):
    """A tensor type, with its dimensions' names in the order that they were written."""

    at: Span
    type: Type
    order: list[str]


def parse_text(text: str, name: str = "") -> Expression:
    """An expression that a caller gives. `name` says which, in errors."""
    if not isinstance(text, str):
        raise ModelError(f"an expression is text, not {type(text).__name__}")
    return parse(Span.of(text.removeprefix("\ufeff"), name))


def parse(span: Span) -> Expression:
    text = span.whole[span.start : span.end].rstrip()
    with span.blamed():
        _require_shallow(text)
    outer = _parsing.set(span)
    try:
        tree: Any = _parser().parse(text)
    except UnexpectedToken as error:
        if error.token.type == "$END":
            raise span.part(span.start + len(text), span.end).error("the expression ends too soon") from None
        raise _at(error.token).error(f"unexpected {error.token[:40]!r}") from None
    except UnexpectedCharacters as error:
        at = span.part(span.start + (error.pos_in_stream or 0), span.end)
        raise at.error(f"unexpected {error.char!r}") from None
    finally:
        _parsing.reset(outer)
    return tree


def _require_shallow(text: str) -> None:
    """A scan refuses much sooner than a parse would."""
    chains = [0]  # the operators so far, in each bracket that is open
    for mark in _MARK.finditer(text):
        match mark.lastgroup:
            case "opening":
                chains.append(0)
            case "closing" if len(chains) > 1:
                chains.pop()
            case "comma":
                chains[-1] = 0
            case _:
                chains[-1] += 1
        if len(chains) > MAX_NESTING + 1:
            raise ModelError(f"brackets are nested more than {MAX_NESTING} deep")
        if chains[-1] > MAX_CHAIN:
            raise ModelError(f"it has more than the limit of {MAX_CHAIN} operators in a row; bracket some")


def unquoted(text: str) -> str:
    """A string's contents. An escape in hexadecimal is one byte of UTF-8."""

    def meaning(found: re.Match[bytes]) -> bytes:
        return bytes([int(found[1], 16)]) if found[1] else _CONTROLS.get(found[2], found[2])

    return _ESCAPE.sub(meaning, text[1:-1].encode(errors="replace")).decode(errors="replace")


def literal_index(node: Expression, name: str, type: Type) -> int:
    """A dense dimension's label, which is an integer inside it."""
    if not (isinstance(node, Literal) and node.text.strip("\"'").isdecimal()):
        raise node.at.error(f"dimension {name!r} takes an integer, or an expression in round brackets")
    if (index := float(node.text.strip("\"'"))) >= type.sizes[name]:
        raise node.at.error(f"index {node.text} is outside dimension {name!r} of {type}")
    return int(index)


def literal_label(node: Expression) -> str | None:
    """A mapped dimension's label, if the node is one: a name, an integer or a string."""
    if not isinstance(node, Literal):
        return bare_name(node)
    if node.text[0] in "\"'":
        return unquoted(node.text)
    return node.text if re.fullmatch(r"-?\w+", node.text) else None


@cache
def _parser() -> Lark:
    return Lark.open("grammar.lark", __file__, parser="lalr", transformer=_Tree())


def _at(token: Token) -> Span:
    span = _parsing.get()
    start = span.start + (token.start_pos or 0)
    return span.part(start, start + len(token))


def _written(token: Token, text: str) -> _Written:
    with _at(token).blamed():
        cell, dimensions = written_dimensions(text)
        if not dimensions:
            raise ModelError("a tensor needs a dimension; write a scalar as a number")
        return _Written(_at(token), Type.of(cell, dimensions), [name for name, _ in dimensions])


def _indexed(written: _Written, form: str) -> _Written:
    if written.type.mapped:
        raise written.at.error(f"{written.type} has a mapped dimension, so it cannot be {form}")
    return written


def _block(written: _Written, nested: tuple[Any, ...] | Expression) -> dict[int, Expression]:
    """By position. The list goes through the indexed dimensions in the order that they were written."""
    at, type, order = written
    cells = _flattened((nested,))
    if len(cells) != math.prod(type.shape) or isinstance(nested, tuple) != bool(type.dimensions):
        what = f"a block of {type}" if type.mapped else type
        found = f"the list has {len(cells)}" if isinstance(nested, tuple) else "there is no list"
        raise at.error(f"{what} has {math.prod(type.shape)} cells, but {found}")
    axes = [type.names.index(name) for name in order if name in type.names]
    return dict(
        zip(np.arange(len(cells)).reshape(type.shape).transpose(axes).ravel().tolist(), cells, strict=True)
    )


def _literal(written: _Written, blocks: Mapping[tuple[str, ...], Mapping[int, Expression]]) -> Expression:
    type, size = written.type, math.prod(written.type.shape)
    cells = {row * size + at: cell for row, block in enumerate(blocks.values()) for at, cell in block.items()}
    return syntax.Cells(written.at, type, cells, tuple(blocks) if type.mapped else ())


def _flattened(nested: tuple[Any, ...]) -> list[Expression]:
    cells: list[Expression] = []
    pending: list[Any] = [nested]
    while pending:
        if isinstance(item := pending.pop(), tuple):
            pending.extend(reversed(item))
        else:
            cells.append(item)
    return cells


@v_args(inline=True)
class _Tree(Transformer[Token, Any]):
    """A method for each rule of the grammar."""

    def number(self, token: Token) -> Expression:
        return Literal(_at(token), str(token), float(token))

    def string(self, token: Token) -> Expression:
        return Literal(_at(token), str(token), syntax.string_value(unquoted(token)))

    def name(self, token: Token, output: Token | None) -> Expression:
        if token in _TRUTHS and not output:
            return Literal(_at(token), str(token), _TRUTHS[token])
        return self.call(token, None, output)

    def query(self, token: Token) -> Expression:
        return Call(_at(token), "query", (self.name(token, None),))

    def call(self, name: Token, arguments: Sequence[Expression] | None, output: Token | None) -> Expression:
        return Call(_at(name), str(name), tuple(arguments or ()), "".join((output or "").split()))

    def function(self, name: Token, parameters: Sequence[Expression] | None, body: Expression) -> Expression:
        names = tuple(filter(None, map(bare_name, parameters or ())))
        if name != "f" or len(set(names)) < len(parameters or ()):
            raise _at(name).error("a lambda is written f(x,y)(..), with distinct names for its parameters")
        return syntax.Lambda(_at(name), names, body)

    def infix(self, left: Expression, operator: Token, right: Expression) -> Expression:
        return Operation(_at(operator), str(operator), (left, right))

    def prefix(self, operator: Token, operand: Expression) -> Expression:
        if operator == "-" and isinstance(operand, Literal) and operand.text[0].isdigit():
            return Literal(_at(operator), f"-{operand.text}", -operand.value)
        return Operation(_at(operator), str(operator), (operand,))

    def membership(self, value: Expression, operator: Token, items: Sequence[Expression]) -> Expression:
        for item in items:
            if not isinstance(item, Literal):
                raise item.at.error("the list after 'in' holds only numbers and strings")
        return Operation(_at(operator), "in", (value, *items))

    def group(self, bracket: Token, items: Sequence[Expression]) -> Expression:
        return syntax.Group(_at(bracket), tuple(items))

    def switch(self, keyword: Token, subject: Expression, *rest: Any) -> Expression:
        *cases, default = rest
        return Call(_at(keyword), "switch", (subject, *(part for case in cases for part in case), default))

    def index(self, tensor: Expression, index: Expression) -> Expression:
        return syntax.Slice(index.at, tensor, (("", index),), is_braced=False)

    def braced_index(self, tensor: Expression, index: Expression) -> Expression:
        return syntax.Slice(index.at, tensor, (("", index),))

    def slice(self, tensor: Expression, address: Address) -> Expression:
        return syntax.Slice(address[0][1].at, tensor, address)

    def type(self, token: Token) -> _Written:
        return _written(token, token)

    def pattern(self, token: Token) -> Expression:
        name = re.split(r"\W", token)[0]
        written = _written(token, "tensor" + token.removeprefix(name))
        return syntax.Pattern(_at(token), name, _indexed(written, "generated").type)

    def generate(self, written: _Written, body: Expression) -> Expression:
        return syntax.Generate(written.at, _indexed(written, "generated").type, body)

    def listed(self, written: _Written, nested: tuple[Any, ...]) -> Expression:
        return _literal(written, {(): _block(_indexed(written, "a list"), nested)})

    def addressed(self, written: _Written, *entries: tuple[Address, Expression] | None) -> Expression:
        type = written.type
        blocks: dict[tuple[str, ...], dict[int, Expression]] = {}
        for address, value in filter(None, entries):
            at, by_name = address[0][1].at, dict(address)
            if sorted(name for name, _ in address) != type.all_names:
                raise at.error(f"a cell's address names each dimension of {type} once")
            labels = tuple(
                label for name in type.mapped if (label := literal_label(by_name[name])) is not None
            )
            if len(labels) < len(type.mapped):
                raise at.error("a label is a name, an integer or a string")
            indices = [literal_index(by_name[name], name, type) for name in type.names]
            position = int(np.ravel_multi_index(indices, type.shape)) if indices else 0
            blocks.setdefault(labels, {})[position] = value
        return _literal(written, blocks)

    def labelled(self, written: _Written, entries: list[tuple[str, Any]]) -> Expression:
        """Braces nest once for each mapped dimension, in the order that those were written."""
        at, type, order = written
        names, blocks = [name for name in order if name in type.mapped], {}
        pending: list[tuple[tuple[str, ...], Any]] = [((), entries)]
        for labels, inner in pending:
            if isinstance(inner, list) != (len(labels) < len(names)):
                raise at.error(
                    f"{type} needs a level of braces for each of its {len(names)} mapped dimension(s)"
                )
            if isinstance(inner, list):
                pending += [((*labels, label), deeper) for label, deeper in inner]
            else:
                blocks[tuple(labels[names.index(name)] for name in type.mapped)] = _block(written, inner)
        return _literal(written, blocks)

    def keyed(self, *entries: tuple[str, Any]) -> list[tuple[str, Any]]:
        return list(entries)

    def key(self, *tokens: Token) -> str:
        return unquoted(tokens[0]) if tokens[0].type == "STRING" else "".join(tokens)

    def label(self, name: Token, index: Expression) -> tuple[str, Expression]:
        return str(name), index

    def items(self, *parts: Any) -> tuple[Any, ...]:
        return parts

    address = case = cell = entry = row = items
