"""The inner step of a register tile: how it reads a panel, and how it multiplies and adds.

No integer instruction here is given operands that saturate it, so sums are exact, and wrap as int32 does.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Array, DType
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.emit.conversions import decode

_PMADDWD = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_PMADDUBSW = {32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}


class PanelRows(NamedTuple):
    """The part of a panel that one step reads."""

    start: Pointer
    dtype: DType
    lanes: int
    vectors: int

    def load(self, row: Int) -> list[Val]:
        first = self.start + row * (self.lanes * self.vectors)
        return [(first + n * self.lanes).load(Lanes(self.lanes)) for n in range(self.vectors)]


@dataclass(frozen=True)
class Dot:
    """One element of each operand, in the type of the sums."""

    @property
    def elements(self) -> int:
        """How much depth a step covers."""
        return self.words

    @property
    def words(self) -> int:
        """How much of a left row a step uses, in units as large as a sum."""
        return 1

    @property
    def rows(self) -> int:
        """How much of a panel a step uses."""
        return 1

    def sum_type(self, left: DType) -> DType:
        return left

    def joined(self, matrix: Formula) -> Formula:
        """`[..., depth, columns]` in the type of the sums, with the elements of a step made into one."""
        return matrix

    def joined_array(self, matrix: Array) -> Array:
        """As `joined`, for a constant, which stays as narrow as it can."""
        return matrix

    def terms(self, panel: PanelRows, dtype: DType) -> Iterator[tuple[Int, list[Val]]]:
        """Each word of a left row, with the vectors that it multiplies."""
        yield 0, [decode(raw, panel.dtype).to(dtype) for raw in panel.load(0)]

    def step(self, rows: Sequence[Pointer], panel: PanelRows, totals: Sequence[Sequence[Variable]]) -> None:
        """Add to each row's totals what this part of the panel gives it."""
        for word, vectors in self.terms(panel, rows[0].dtype):
            for row, row_totals in zip(rows, totals, strict=True):
                element = row[word].spread(panel.lanes)
                for total, vector in zip(row_totals, vectors, strict=True):
                    total.value = self.add(total.value, element, vector)

    def add(self, total: Val, left: Val, right: Val) -> Val:
        return left.fma(right, total)


PLAIN_DOT = Dot()


class _IntegerDot(Dot):
    def sum_type(self, left: DType) -> DType:
        return DType.INT32

    def joined_array(self, matrix: Array) -> Array:
        *batch, _, columns = matrix.shape
        matrix = matrix if matrix.dtype == np.int8 else matrix.astype(np.int16)
        steps = np.ascontiguousarray(matrix.reshape(*batch, -1, self.elements, columns).swapaxes(-1, -2))
        return steps.view(f"i{self.elements * steps.itemsize}")[..., 0]


@dataclass(frozen=True)
class ByteDot(_IntegerDot):
    """A word is four bytes: signed on the right, and of the machine's `dot_bytes` on the left."""

    elements = 4

    def add(self, total: Val, left: Val, right: Val) -> Val:
        if total.f.machine.architecture == "x86_64":
            return _call("x86.avx512.vpdpbusd.512", total, total, left, right)
        operands = left.bits_as(DType.INT8), right.bits_as(DType.INT8)
        return _call("aarch64.neon.sdot.v4i32.v16i8", total, total, *operands)


@dataclass(frozen=True)
class SmallByteDot(_IntegerDot):
    """As `ByteDot`, through `pmaddubsw`. Only for weights that cannot saturate its sums of two products."""

    elements = 4

    def add(self, total: Val, left: Val, right: Val) -> Val:
        f, size = total.f, total.f.machine.vector_bytes
        operands = left.bits_as(DType.INT8), right.bits_as(DType.INT8)
        pairs = f.call(f"llvm.x86.{_PMADDUBSW[size]}", *operands, returns=DType.INT16, lanes=size // 2)
        ones = f.reloaded(f.number(1, DType.INT16).spread(size // 2))
        return total + _call(f"x86.{_PMADDWD[size]}", total, pairs, ones)


@dataclass(frozen=True)
class PairDot(_IntegerDot):
    """A word is two int16. A panel of 16-bit elements holds pairs of int8."""

    elements = 2

    def joined(self, matrix: Formula) -> Formula:
        *batch, depth, columns = matrix.shape
        shape, steps = (*batch, depth // 2, columns), (*(1,) * len(batch), 2, 1)
        even, odd = (matrix.sliced((*(0,) * len(batch), first, 0), steps, shape) for first in (0, 1))
        low = apply("and", even, Formula.filled(shape, 0xFFFF, DType.INT32))
        return apply("or", low, apply("mul", odd, Formula.filled(shape, 0x10000, DType.INT32)))

    def terms(self, panel: PanelRows, dtype: DType) -> Iterator[tuple[Int, list[Val]]]:
        half = DType.INT8 if panel.dtype is DType.INT16 else DType.INT16
        yield 0, [raw.bits_as(half).to(DType.INT16) for raw in panel.load(0)]

    def add(self, total: Val, left: Val, right: Val) -> Val:
        machine, left = total.f.machine, left.bits_as(DType.INT16)
        if machine.architecture == "x86_64":
            return total + _call(f"x86.{_PMADDWD[machine.vector_bytes]}", total, left, right)
        for half in (0, 1):
            column = right.shuffle(range(half, right.lanes, 2))
            total += left.shuffle([half] * total.lanes).to(DType.INT32) * column.to(DType.INT32)
        return total


def _call(intrinsic: str, like: Val, *operands: Val) -> Val:
    return like.f.call(f"llvm.{intrinsic}", *operands, returns=like.dtype, lanes=like.lanes)
