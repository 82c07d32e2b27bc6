"""The syntax tree of a ranking expression."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from graphkiln.errors import InputError
from graphkiln.frontends.vespa.language.spans import Span
from graphkiln.frontends.vespa.language.types import Type

_EXPONENT = 0x7FF << 52  # the bits of a double that hold it


@dataclass(eq=False, repr=False, slots=True)
class Expression:
    at: Span


@dataclass(eq=False, repr=False, slots=True)
class Literal(Expression):
    """A number, a truth or a string."""

    text: str
    value: float


@dataclass(eq=False, repr=False, slots=True)
class Call(Expression):
    """A name, a feature, or a call of a function. Which of them it is depends on the scope."""

    name: str
    arguments: tuple[Expression, ...] = ()
    output: str = ""  # with its leading dot


@dataclass(eq=False, repr=False, slots=True)
class Operation(Expression):
    """A prefix or infix operator. The operands of `in` are a value and then the list's items."""

    operator: str
    operands: tuple[Expression, ...]


@dataclass(eq=False, repr=False, slots=True)
class Group(Expression):
    """Brackets around an expression, or around the names that `rename` takes."""

    items: tuple[Expression, ...]


@dataclass(eq=False, repr=False, slots=True)
class Lambda(Expression):
    parameters: tuple[str, ...]
    body: Expression


@dataclass(eq=False, repr=False, slots=True)
class Slice(Expression):
    """The short forms `t[i]` and `t{i}` have "" for the dimension's name."""

    tensor: Expression
    address: tuple[tuple[str, Expression], ...]
    is_braced: bool = True


@dataclass(eq=False, repr=False, slots=True)
class Generate(Expression):
    type: Type
    body: Expression


@dataclass(eq=False, repr=False, slots=True)
class Pattern(Expression):
    """`range`, `diag` or `random`."""

    name: str
    type: Type


@dataclass(eq=False, repr=False, slots=True)
class Cells(Expression):
    """A literal tensor, by each cell's row-major position in the sorted dimensions. The others are 0.

    With mapped dimensions, the positions run through a block for each of `addresses` in turn.
    """

    type: Type
    cells: dict[int, Expression]
    addresses: tuple[tuple[str, ...], ...] = ()  # labels, in the sorted order of their dimensions


def children(node: Expression) -> tuple[Expression, ...]:
    match node:
        case Call(arguments=parts) | Operation(operands=parts) | Group(items=parts):
            return parts
        case Lambda() | Generate():
            return (node.body,)
        case Slice():
            return (node.tensor, *(index for _, index in node.address))
        case Cells():
            return tuple(node.cells.values())
    return ()


def descendants(node: Expression) -> Iterator[Expression]:
    """The node and all below it."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += children(node)


def bare_name(node: Expression) -> str | None:
    """The name, if the node is nothing more."""
    return node.name if isinstance(node, Call) and not (node.arguments or node.output) else None


def ungrouped(node: Expression) -> Expression:
    while isinstance(node, Group) and len(node.items) == 1:
        node = node.items[0]
    return node


def string_value(text: str) -> float:
    """The number that Vespa has for a string. It is a hash, so only `==` and `in` make sense of it."""
    if not isinstance(text, str):
        raise InputError(f"string_value takes text, not {type(text).__name__}")
    bits = xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
    if bits & _EXPONENT == _EXPONENT:  # it would be NaN or infinite, so the exponent loses its lowest bit
        bits ^= _EXPONENT & -_EXPONENT
    return struct.unpack("d", struct.pack("Q", bits))[0]
