"""Float32 products that also use the addition pipes of AMD's cores, by Winograd's inner product of 1968:

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

The last two terms belong to one operand each, so they are summed once for a row or a column. What is left
does two products with one multiply-add and two additions. Every third product is done plainly, which gives
both kinds of pipe the same work: three products in the time of two.

Spreading a number across a vector would take an addition pipe too. So vectors run along the depth:

    for each 4 columns of the panel:
        for each 3 vectors of the block:
            lanes[row, column] += (a0 + b1) * (a1 + b0) + a2 * b2
        sums[row, column] += (sum of the lanes - the row's own terms - the column's) * both scales

The additions need operands of like size, so each block is scaled to a norm near 1, by a power of two.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

import numpy as np

from graphkiln.ir import Array, DType, dims
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.isa.microkernel import FetchAhead, Microkernel, Operands, Sums, offers
from graphkiln.targets.cpu.isa.scaled_blocks import (
    F32,
    SAFE_ENERGY,
    ScaledBlocks,
    column_norms,
    even_block,
    is_uneven,
    suit_scaling,
)

_LANES = 16
_ROWS, _COLUMNS = 5, 4  # 20 sums, 8 vectors of weights, 2 of a row and 2 additions fill the 32 registers
_LONGEST_BLOCK = 768  # five rows of this stay in the first cache while the panel streams past
_LEAST_DEPTH = 256  # summing the lanes takes an eighth as long as the products at this depth
_FEWEST_COLUMNS = 256  # scaling a row takes about as long as multiplying it by 8
_FEW_ROWS = 12  # these wait for the weights to arrive, however they multiply
_MOST_UNEVEN = 256  # errors then stay under 1e-4, even if the inputs are as uneven the other way
_RULING_SHARE = 0.9  # of a row's squares in one element: it may be a selection, or a marker with no weight
_HEADROOM = 2.0**8  # a huge row is scaled down by this, since a column may have been scaled up


class _Header(IntEnum):
    """The words in front of a row's block. They take a whole vector, so that the block is aligned."""

    SCALE = 0
    OWN_TERMS = 1
    IS_PLAIN = 2  # as an integer: the row does not suit pairing


@dataclass(frozen=True, kw_only=True)
class Paired(ScaledBlocks):
    """A panel's step is a row of scales, a row of own terms, and `[groups of columns, vectors, 4, lanes]`."""

    rows: int = _ROWS
    cost = 3 / 4

    @property
    def words(self) -> int:
        return _LANES + self.block

    @property
    def panel_rows(self) -> int:
        return 2 + self.block

    @property
    def _triples(self) -> int:
        """The block's vectors go in threes, and any that are left over are multiplied plainly."""
        return self.block // (3 * _LANES)

    def packed(self, matrix: Array) -> Array:
        blocks = self.blocks_of(matrix)
        norms = column_norms(blocks)
        scales = np.exp2(np.rint(np.log2(np.maximum(norms, 2.0**-60))))
        scales[(norms == 0) & ~blocks.any(-2, keepdims=True)] = 0  # so that the results are exactly 0
        *batch, steps, _, columns = blocks.shape
        panels = np.empty((*batch, columns // self.width, steps, self.panel_rows, self.width), np.float32)
        for at in np.ndindex(panels.shape[:-2]):  # a piece at a time, which stays in cache
            *outer, panel, step = at
            piece = (*outer, step, slice(None), slice(panel * self.width, (panel + 1) * self.width))
            scaled = blocks[piece] / np.where(scales[piece], scales[piece], 1)
            triples = scaled[: self._triples * 3 * _LANES].reshape(-1, 3, _LANES, self.width)
            panels[at][0], panels[at][1] = scales[piece], (triples[:, 0] * triples[:, 1]).sum((0, 1), float)
            groups = scaled.reshape(-1, _LANES, self.width // _COLUMNS, _COLUMNS).transpose(2, 0, 3, 1)
            panels[at][2:].reshape(groups.shape)[...] = groups
        return panels.reshape(*batch, -1, steps * self.panel_rows, self.width)

    def convert_step(self, source: Pointer, count: int, out: Pointer) -> None:
        f = source.f
        squares, peaks = (f.variable(0, F32, 4 * _LANES) for _ in range(2))  # wide, so that no sum waits
        for index, lanes in f.sweep(0, count, 4 * _LANES):
            x = (source + index).load(lanes)
            squares.value, peaks.value = x.fma(x, squares.value), peaks.value.at_least(abs(x))
        energy, peak = squares.value.fold(Val.__add__), peaks.value.fold(Val.at_least)
        is_safe = (energy > 1 / SAFE_ENERGY) & (energy < SAFE_ENERGY)
        is_zero = peak.eq(0) & energy.eq(0)
        # Halving the exponent gives the root, to the nearest power of two.
        norm = ((energy.bits_as(DType.INT32) + (128 << 23)) >> 24 << 23).bits_as(F32)
        scale = is_safe.select(norm, (energy < 1).select(f.number(1, F32), _HEADROOM))
        factor, scaled = 1 / scale, out + _LANES
        for index, x in self.vectors_of(source, count):
            (scaled + index).store(x * factor)
        own = f.variable(0, F32, _LANES)
        for triple in f.range(self._triples):
            first, second = ((scaled + (3 * triple + n) * _LANES).load(Lanes(_LANES)) for n in range(2))
            own.value = first.fma(second, own.value)
        suits = is_zero | (is_safe & (peak * peak < _RULING_SHARE * energy))
        out[_Header.SCALE], out[_Header.OWN_TERMS] = is_zero.select(0, scale), own.value.fold(Val.__add__)
        out.of(DType.INT32)[_Header.IS_PLAIN] = (~suits).to(DType.INT32)

    def step(self, rows: Sequence[Pointer], panel: Pointer, sums: Sums, fetch_ahead: FetchAhead) -> None:
        """A tile with both kinds of row is done both ways, so that no row's result depends on the others."""
        f, groups = panel.f, self.width // _COLUMNS
        is_plain = [row.of(DType.INT32)[_Header.IS_PLAIN].ne(0) for row in rows]
        paired, plain = (f.stack(len(rows) * groups * _LANES, F32) for _ in range(2))
        with f.if_(~reduce(operator.and_, is_plain)):
            self._multiply(rows, panel, paired, self._triples, fetch_ahead)
        with f.if_(reduce(operator.or_, is_plain), rare=True):
            self._multiply(rows, panel, plain, 0, lambda _: None)
        for number, (row, row_sums) in enumerate(zip(rows, sums, strict=True)):
            parts = (
                f.pointer(is_plain[number].select(plain.address, paired.address), F32)
                + number * groups * _LANES
            )
            for vector, total in enumerate(row_sums):
                four = [(parts + (4 * vector + n) * _LANES).load(Lanes(_LANES)) for n in range(4)]
                scale, own = (
                    (panel + (n * self.width + vector * _LANES)).load(Lanes(_LANES)) for n in range(2)
                )
                product = _summed(four, 4) - is_plain[number].select(0, own + row[_Header.OWN_TERMS])
                total.value = (product * scale).fma(row[_Header.SCALE], total.value)

    def _multiply(
        self, rows: Sequence[Pointer], panel: Pointer, parts: Pointer, triples: int, fetch_ahead: FetchAhead
    ) -> None:
        """Each row and group of columns gets a vector in `parts`: four partial sums of each column."""
        f, groups, vectors = panel.f, self.width // _COLUMNS, self.block // _LANES
        for group in f.range(groups):
            weights = panel + 2 * self.width + group * (_COLUMNS * self.block)
            totals = [[f.variable(0, F32, _LANES) for _ in range(_COLUMNS)] for _ in rows]

            def left(row: Pointer, index: Int) -> Val:
                return (row + (index + 1) * _LANES).load(Lanes(_LANES))

            def right(index: Int) -> list[Val]:
                return [
                    (weights + (index * _COLUMNS + n) * _LANES).load(Lanes(_LANES)) for n in range(_COLUMNS)
                ]

            def add_plainly(index: Int) -> None:
                columns = right(index)
                for row, row_totals in zip(rows, totals, strict=True):
                    a = left(row, index)
                    for total, b in zip(row_totals, columns, strict=True):
                        total.value = a.fma(b, total.value)

            self._fetch_next_rows(rows, group)
            for index in f.range(0, 3 * triples, 3):
                fetch_ahead(3 * _COLUMNS // self.vectors)
                firsts, seconds = right(index), right(index + 1)
                for row, row_totals in zip(rows, totals, strict=True):
                    a0, a1 = left(row, index), left(row, index + 1)
                    for total, b0, b1 in zip(row_totals, firsts, seconds, strict=True):
                        total.value = (a0 + b1).fma(a1 + b0, total.value)
                add_plainly(index + 2)
            for index in f.range(3 * triples, vectors):
                add_plainly(index)
            for number, row_totals in enumerate(totals):
                (parts + (number * groups + group) * _LANES).store(_summed([x.value for x in row_totals], 1))

    def _fetch_next_rows(self, rows: Sequence[Pointer], group: Int) -> None:
        """A share of the next tile's rows, if they are evenly spaced: its first group reads them all."""
        if len(rows) == _ROWS:
            lines = -(-self.words * _COLUMNS // (_LANES * self.width))
            ahead = (rows[1].address - rows[0].address) * _ROWS
            for row in rows:
                for line in range(lines):
                    ((row.of(DType.UINT8) + ahead).of(F32) + (group * lines + line) * _LANES).prefetch()


def _summed(vectors: Sequence[Val], size: int) -> Val:
    """Four vectors as one: each sums its runs of four pieces of `size` lanes, into one piece of the run."""

    def halved(a: Val, b: Val) -> Val:
        def pick(parity: int) -> Val:
            starts = (
                run + side + (2 * n + parity) * size
                for run in range(0, _LANES, 4 * size)
                for side in (0, _LANES)
                for n in (0, 1)
            )
            return a.shuffle((start + lane for start in starts for lane in range(size)), b)

        return pick(0) + pick(1)

    return halved(halved(*vectors[:2]), halved(*vectors[2:]))


@offers
def _offer(machine: Machine, operands: Operands) -> Microkernel | None:
    """With 16 registers the tile is too small to gain. Narrower weights would take more memory here."""
    if not (machine.has_addition_pipes and machine.lanes() == _LANES and operands.allows_winograd):
        return None
    weights = operands.float_weights()
    if weights is None or weights.dtype != np.float32 or dims.known_le(operands.rows, _FEW_ROWS):
        return None
    depth, columns = weights.shape[-2:]
    is_large = depth >= _LEAST_DEPTH and columns >= _FEWEST_COLUMNS
    if not (is_large and suit_scaling(weights)) or is_uneven(weights, _MOST_UNEVEN):
        return None
    return Paired.on(machine, F32, operands.columns, block=even_block(depth, _LONGEST_BLOCK, _LANES))
