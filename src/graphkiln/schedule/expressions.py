"""What one element of a tensor is, as a function of its position."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphkiln.ir import Array, Dim, DType, Origin, Shape, dims
from graphkiln.support.arrays import Deferred

# Those that take about one instruction.
CHEAP_FUNCTIONS = frozenset(
    ["add", "sub", "mul", "max", "min", "neg", "abs", "select", "cast", "lt", "le", "eq", "and", "or", "not"]
)


@dataclass(eq=False)
class Buffer:
    """A stretch of memory with room for `shape`. A constant has `contents`, stored in row-major order."""

    dtype: DType
    shape: Shape
    contents: Array | Deferred | None = None

    @property
    def most_bytes(self) -> int:
        return math.prod(dims.bounds(size)[1] for size in self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Lookup:
    """Adds `index * stride` to an address. A negative index counts back from `size`."""

    index: Expression
    size: Dim
    stride: Dim
    origin: Origin


@dataclass(frozen=True)
class Load:
    """The element of `buffer` at `offset + position · strides`. With no buffer, that number itself."""

    buffer: Buffer | None
    offset: Dim
    strides: Shape
    lookups: tuple[Lookup, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype if self.buffer else DType.INT64

    @property
    def operands(self) -> tuple[Expression, ...]:
        return tuple(lookup.index for lookup in self.lookups)


@dataclass(frozen=True, eq=False)
class Literal:
    value: Any
    dtype: DType
    operands = ()


@dataclass(frozen=True, eq=False)
class Apply:
    """An elementwise function, "cast", "bitcast", or one of a target's own instructions."""

    function: str
    operands: tuple[Expression, ...]
    dtype: DType
    origin: Origin = ()


@dataclass(frozen=True)
class Result:
    """Stands for the value that a kernel has just computed."""

    dtype: DType
    operands = ()


Expression: TypeAlias = Load | Literal | Apply | Result


def walk(*roots: Expression) -> Iterator[Expression]:
    """Each subexpression once, after its operands."""
    seen: set[Expression] = set()

    def visit(expression: Expression) -> Iterator[Expression]:
        if expression not in seen:
            seen.add(expression)
            for operand in expression.operands:
                yield from visit(operand)
            yield expression

    for root in roots:
        yield from visit(root)


def loads(*roots: Expression) -> list[Load]:
    return [expression for expression in walk(*roots) if isinstance(expression, Load)]


def map_loads(root: Expression, change: Callable[[Load], Expression]) -> Expression:
    if isinstance(root, Load) and not root.lookups:
        return change(root)
    new: dict[Expression, Expression] = {}
    for old in walk(root):
        if isinstance(old, Apply):
            new[old] = Apply(old.function, tuple(new[x] for x in old.operands), old.dtype, old.origin)
        elif isinstance(old, Load):
            lookups = tuple(dataclasses.replace(lookup, index=new[lookup.index]) for lookup in old.lookups)
            new[old] = change(Load(old.buffer, old.offset, old.strides, lookups))
        else:
            new[old] = old
    return new[root]
