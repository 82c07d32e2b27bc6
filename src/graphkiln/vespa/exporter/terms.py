"""Ranking expressions whose dimensions have no names yet."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from graphkiln.ir import Array, Dim, DType, Symbol

T = TypeVar("T")


class Dimension(Symbol):
    """A dimension of one term. As a symbol, it is the index along it."""

    def __init__(self, size: int, pinned: str | None = None) -> None:
        super().__init__("index", 0, size - 1)
        self.size, self.pinned = size, pinned


@dataclass(eq=False)
class Use:
    """An operand. A `rename` is needed unless each of its dimensions gets the name of the one it maps to.

    With no mapping it is read cell by cell, under whatever names it has, and so is computed beforehand.
    """

    term: Term
    mapping: Mapping[Dimension, Dimension] | None


class Declaration(NamedTuple):
    """The text of a tensor type."""

    cell: str
    dimensions: Sequence[Dimension]


class Precedes(NamedTuple):
    """A wish that one name sort before another, worth about `weight` operations."""

    first: Dimension
    second: Dimension
    weight: int


Part: TypeAlias = str | Dimension | Use | Declaration
Axes: TypeAlias = tuple[Dimension | None, ...]


@dataclass(eq=False)
class Term:
    """One expression, as text with holes. All its dimensions, the inner ones too, must differ in name."""

    parts: Sequence[Part]
    dimensions: Sequence[Dimension]
    cell: str
    inner: Sequence[Dimension] = ()  # those that it reduces or slices away
    orders: Sequence[Precedes] = ()
    data: Array | None = None  # of a constant, with an axis for each dimension
    view: tuple[Term, Mapping[Dimension, Dim]] | None = None  # the term and address that a cell reads
    is_reference: bool = False  # it costs nothing to write twice
    stands_alone: bool = False  # in a function of its own, even if it is read once
    label: str = ""  # what to name its function or constant after

    @property
    def uses(self) -> list[Use]:
        return [part for part in self.parts if isinstance(part, Use)]

    @property
    def size(self) -> int:
        return math.prod(dimension.size for dimension in self.dimensions)

    @property
    def number(self) -> float | None:
        return None if self.data is None or self.dimensions else float(self.data)


@dataclass(frozen=True)
class Placed:
    """A term with ONNX's order of axes. An axis of size 1, or one along which nothing changes, has None.

    So transposing, broadcasting, squeezing and unsqueezing write no text.
    """

    term: Term
    axes: Axes

    def use(self, own: Axes) -> Use:
        """As the operand of a term that has these dimensions for its axes."""
        pairs = zip(self.axes, own, strict=True)
        return Use(self.term, {old: new for old, new in pairs if old is not None and new is not None})

    def address(self, indices: Iterable[T]) -> dict[Dimension, T]:
        """Given an index for each axis, that for each of the term's dimensions."""
        return {axis: index for axis, index in zip(self.axes, indices, strict=True) if axis is not None}


def present(axes: Iterable[Dimension | None]) -> list[Dimension]:
    return [axis for axis in axes if axis is not None]


def fresh_axes(*operands: Placed) -> Axes:
    """A new dimension for each axis that any of the operands has one for."""
    columns = map(present, zip(*(operand.axes for operand in operands), strict=True))
    return tuple(Dimension(column[0].size) if column else None for column in columns)


def cell_of(dtype: DType) -> str:
    return "double" if dtype is DType.FLOAT64 else "float"


def number_text(number: float) -> str:
    if not math.isfinite(number):  # Vespa would fold 1 / 0 into a word that it cannot read, but leaves a call
        return "sqrt(-1)" if math.isnan(number) else "exp(1000)" if number > 0 else "log(0)"
    text = repr(float(number)).removesuffix(".0")
    return f"({text})" if text.startswith("-") else text


def constant(array: Array, cell: str) -> Placed:
    """Axes along which the array repeats itself are left out."""
    for axis in range(array.ndim):
        first = array[(*[slice(None)] * axis, slice(1))]
        if array.strides[axis] == 0 or np.all(array == first):
            array = first
    axes = tuple(Dimension(size) if size > 1 else None for size in array.shape)
    data = array.squeeze().astype(np.float64 if cell == "double" or array.size == 1 else np.float32)
    parts = [] if data.ndim else [number_text(float(data))]
    return Placed(Term(parts, present(axes), cell, data=data, is_reference=True), axes)


def in_order(terms: Sequence[Term]) -> list[Term]:
    """These terms and all that they use, each after its operands."""
    ordered, seen = [], set()
    pending = [(term, False) for term in reversed(terms)]
    while pending:
        term, is_ready = pending.pop()
        if is_ready:
            ordered.append(term)
        elif term not in seen:
            seen.add(term)
            pending += [(term, True), *((use.term, False) for use in reversed(term.uses))]
    return ordered
