"""A microkernel: one way to multiply a few rows by a panel of columns, with all the sums in registers.

    for each step in depth:
        load `vectors` vectors from the panel
        for each of `rows` rows:
            spread one word of the row across a vector
            for each vector: sums[row][vector] = add(sums[row][vector], word, vector)

This class is the plain form, in which a word is one element and `add` is a multiply-add. Each file in
`microkernels/` is a subclass for another instruction, and says which operands it suits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from graphkiln.ir import Array, Dim, DType
from graphkiln.schedule.formulas import Formula
from graphkiln.targets.cpu.emit import Function, Int, Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.emit.conversions import decode, memory_type
from graphkiln.targets.cpu.isa.machine import Machine

Sums = Sequence[Sequence[Variable]]  # by row, and then by vector
FetchAhead = Callable[[int], None]  # a long step calls it as it goes, with how many panel rows it has read

_NARROW_PANEL_PENALTY = 0.4  # in vectors: a narrow panel loads more of the left operand for each product


@dataclass(frozen=True, kw_only=True)
class Microkernel:
    dtype: DType  # of the sums
    panel_dtype: DType  # a constant keeps its own type, and is widened in registers
    lanes: int
    vectors: int
    rows: int = 6  # with `Machine.tile_vectors`, sums take three registers in four, and operands the rest
    splits_sums: bool = False  # into more accumulators, which is quicker for one row but rounds differently

    @classmethod
    def on(cls, machine: Machine, dtype: DType, columns: Dim | None = None, **fields: Any) -> Self:
        """As wide as the registers allow, unless a narrower one wastes less on padding the columns."""
        lanes, vectors = machine.lanes(dtype), machine.tile_vectors
        if isinstance(columns, int):
            needed = -(-columns // lanes)
            if cls is Microkernel and (vectors, needed) == (2, 3):  # one panel, in the same twelve registers
                return cls(dtype=dtype, panel_dtype=dtype, lanes=lanes, vectors=3, rows=4, **fields)
            vectors = min(range(vectors, 0, -1), key=lambda n: -(-needed // n) * (n + _NARROW_PANEL_PENALTY))
        return cls(dtype=dtype, panel_dtype=dtype, lanes=lanes, vectors=vectors, **fields)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def cost(self) -> float:
        """Vector instructions for each vector of products. The cheapest that suits the operands is taken."""
        return 1

    # Packing

    may_saturate: ClassVar[bool] = False  # its weights were checked in pairs, which must stay neighbours
    converts_rows: ClassVar[bool] = False  # `convert_step` must first put them in a form of its own

    @property
    def left_dtype(self) -> DType:
        return self.dtype

    @property
    def elements(self) -> int:
        """How much depth a step covers."""
        return self.words

    @property
    def words(self) -> int:
        """How much of a left row a step reads, in units as large as a sum."""
        return 1

    @property
    def panel_rows(self) -> int:
        """How much of a panel a step reads."""
        return 1

    def joined(self, matrix: Formula) -> Formula:
        """`[..., depth, columns]` in the type of the sums, with the elements of a step made into one."""
        return matrix

    def joined_array(self, matrix: Array) -> Array:
        """As `joined`, for a constant, which stays as narrow as it can."""
        return matrix

    def packed(self, matrix: Array) -> Array:
        """A constant `[..., depth, columns]` as `[..., panels, rows, width]`.

        A large one is packed in parts, so a panel must depend on its own columns alone.
        """
        return in_panels(self.joined_array(matrix), self.width)

    # Set-up

    @property
    def widened(self) -> Microkernel | None:
        """A quicker microkernel for many rows, whose panel `widen` makes from this one's."""
        if self.dtype is not DType.FLOAT32 or self.panel_dtype is self.dtype or self.converts_rows:
            return None
        dtype = self.dtype
        return Microkernel(
            dtype=dtype, panel_dtype=dtype, lanes=self.lanes, vectors=self.vectors, rows=self.rows
        )

    def widen(self, f: Function) -> None:
        """Write `widen(panel, wide panel, steps)`."""
        panel, wide = f.pointer_parameter(memory_type(self.panel_dtype)), f.pointer_parameter(self.dtype)
        for step in f.range(f.integer_parameter()):
            for word, weights in self.terms(panel + step * (self.panel_rows * self.width)):
                for index, vector in enumerate(weights):
                    (wide + ((step * self.elements + word) * self.vectors + index) * self.lanes).store(vector)

    def rearrange(self, sums: Sums) -> None:
        """Called before the steps and after them, for an instruction that orders its sums another way."""

    @property
    def converter(self) -> Microkernel:
        """One that converts rows as this does, and is equal for layers of any width."""
        return replace(self, vectors=1)

    def convert_step(self, source: Pointer, count: int, out: Pointer) -> Val | None:
        """From `count` elements of a row. One that cannot take all numbers gives whether these suit it."""
        raise NotImplementedError

    # Instruction

    def load(self, panel: Pointer, row: Int) -> list[Val]:
        first = panel + row * self.width
        return [(first + n * self.lanes).load(Lanes(self.lanes)) for n in range(self.vectors)]

    def terms(self, panel: Pointer) -> Iterator[tuple[Int, list[Val]]]:
        """Each word of a left row, with the vectors that it multiplies."""
        yield 0, [decode(raw, self.panel_dtype).to(self.dtype) for raw in self.load(panel, 0)]

    def step(self, rows: Sequence[Pointer], panel: Pointer, sums: Sums, fetch_ahead: FetchAhead) -> None:
        """Add to each row's sums what this part of the panel gives it."""
        for word, vectors in self.terms(panel):
            for row, row_sums in zip(rows, sums, strict=True):
                element = row[word].spread(self.lanes)
                for total, vector in zip(row_sums, vectors, strict=True):
                    total.value = self.add(total.value, element, vector)

    def add(self, total: Val, left: Val, right: Val) -> Val:
        return left.fma(right, total)


def in_panels(matrix: Array, width: int) -> Array:
    """`[..., depth, columns]` as `[..., panels, depth, width]`. It is a view if no padding is needed."""
    if missing := -matrix.shape[-1] % width:
        matrix = np.concatenate([matrix, np.zeros((*matrix.shape[:-1], missing), matrix.dtype)], -1)
    return np.swapaxes(matrix.reshape(*matrix.shape[:-1], -1, width), -2, -3)


class Operands(NamedTuple):
    """What a microkernel is chosen for."""

    left: DType
    right: Formula  # [..., depth, all columns]
    columns: Dim  # of one product, where there are groups
    rows: Dim = 1
    is_fast: bool = False  # the user allows less precision
    allows_winograd: bool = False

    def float_weights(self) -> Array | None:
        """The right operand, if float32 meets a constant of floats that is not divided into groups."""
        is_whole = self.right.dtype.wide is DType.FLOAT32 and self.columns == self.right.shape[-1]
        return self.right.array() if self.left is DType.FLOAT32 and is_whole else None


Offer = Callable[[Machine, Operands], Microkernel | None]
OFFERS: list[Offer] = []


def offers(offer: Offer) -> Offer:
    """Register a function that gives a microkernel, if the machine has it and it suits the operands."""
    OFFERS.append(offer)
    return offer
