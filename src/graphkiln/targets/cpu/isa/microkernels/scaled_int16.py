"""Floats rounded to int16, for `precision="fast"`: one instruction then does twice as many products.

    for each block of depth:
        whole[rows, width] = left[rows, block] @ panel[block, width]       exactly, in int32
        sums += whole * column's scale * row's scale

A dot product is at most the product of the two norms. A row's block is scaled to a norm under 2**15, and a
column's to one under 2**16, so no sum can overflow whatever the numbers are. Nothing is calibrated.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.ir import Array, DType
from graphkiln.targets.cpu.emit import Int, Pointer, Val
from graphkiln.targets.cpu.emit.conversions import nearest_int32
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.isa.microkernel import FetchAhead, Microkernel, Operands, Sums, offers
from graphkiln.targets.cpu.isa.microkernels.int16_pairs import add_pairs, in_words, pair_cost
from graphkiln.targets.cpu.isa.scaled_blocks import (
    F32,
    SAFE_ENERGY,
    ScaledBlocks,
    column_norms,
    even_block,
    suit_scaling,
)

ROW_NORM, COLUMN_NORM = 32700, 65400  # with room for the growth that rounding a block can cause
_LONGEST_BLOCK = 256  # a typical element keeps 11 bits or more, as in float16, and scaling the sums costs 2%
_SMALLEST_SIDE, _FEWEST_WEIGHTS = 64, 8192  # below these, converting a row costs about what it saves
_INFINITE = 2.0**58  # stands for infinity among huge numbers that have been scaled down to under 2**48


@dataclass(frozen=True, kw_only=True)
class ScaledInt16(ScaledBlocks):
    """A row's step is a header with its scale, and then pairs. A panel's is a row of scales, and pairs."""

    cost: float = 0.5

    @property
    def header(self) -> int:
        return self.lanes // 2  # words, so that the pairs are stored in aligned half vectors

    @property
    def words(self) -> int:
        return self.header + self.block // 2

    @property
    def panel_rows(self) -> int:
        return 1 + self.block // 2

    def joined_array(self, matrix: Array) -> Array:
        blocks = self.blocks_of(matrix)
        scales = column_scales(blocks)
        scaled = blocks / scales
        # No weight becomes 0, since an infinity times that would be NaN.
        whole = np.copysign(np.maximum(np.rint(np.abs(scaled)), blocks != 0), scaled).astype(np.int16)
        steps = np.concatenate([scales.view(np.int32), in_words(whole, 2)], -2)
        return steps.reshape(*matrix.shape[:-2], -1, steps.shape[-1])

    def convert_step(self, source: Pointer, count: int, out: Pointer) -> None:
        f = source.f
        energy = f.variable(self._energy(source, count))
        unit, numbers = f.variable(1, F32), f.variable(source.address)
        with f.if_(~((energy.value > 1 / SAFE_ENERGY) & (energy.value < SAFE_ENERGY)), rare=True):
            # The squares have left float32's range, so a copy of the block is moved back into it.
            factor = (energy.value < 1).select(f.number(2.0**90, F32), 2.0**-80)
            moved = f.stack(self.block, F32)
            for index, x in self.vectors_of(source, count):
                (moved + index).store((x * factor).at_least(-_INFINITE).at_most(_INFINITE))
            energy.value, numbers.value = self._energy(moved, count), moved.address
            unit.value = (energy.value >= _INFINITE**2).select(np.inf, 1 / factor)
        scale = energy.value.intrinsic("sqrt") * (1 / ROW_NORM)
        factor = (scale > 0).select(1 / scale, 0)
        out[0] = scale * unit.value
        for index, x in self.vectors_of(f.pointer(numbers.value, F32), count):
            ((out + self.header).of(DType.INT16) + index).store(nearest_int32(x * factor).to(DType.INT16))

    def _energy(self, source: Pointer, count: int) -> Val:
        """The sum of the squares. With one vector at a time, each addition would wait on the last."""
        f, width = source.f, 4 * self.lanes
        squares = f.variable(0, F32, width)
        for index, lanes in f.sweep(0, count, width):
            x = (source + index).load(lanes)
            squares.value = x.fma(x, squares.value)
        return squares.value.fold(Val.__add__)

    def step(self, rows: Sequence[Pointer], panel: Pointer, sums: Sums, fetch_ahead: FetchAhead) -> None:
        f, pairs = panel.f, [(row + self.header).of(DType.INT32) for row in rows]
        wholes = [[f.variable(0, DType.INT32, self.lanes) for _ in row_sums] for row_sums in sums]

        def multiply_pair(index: Int) -> None:
            vectors = [vector.bits_as(DType.INT16) for vector in self.load(panel, index + 1)]
            for row, totals in zip(pairs, wholes, strict=True):
                pair = row[index].spread(self.lanes).bits_as(DType.INT16)
                for total, vector in zip(totals, vectors, strict=True):
                    total.value = add_pairs(total.value, pair, vector)

        unrolled = 2 if self.vectors < 4 else 1  # in a small tile, the loop's own instructions would count
        for index in f.range(0, self.block // 2, unrolled):
            fetch_ahead(unrolled)
            for part in range(unrolled):
                multiply_pair(index + part)
        fetch_ahead(1)
        scales = [vector.bits_as(F32) for vector in self.load(panel, 0)]
        for row, totals, row_sums in zip(rows, wholes, sums, strict=True):
            for whole, scale, total in zip(totals, scales, row_sums, strict=True):
                total.value = (whole.value.to(F32) * scale).fma(row[0], total.value)


def column_scales(blocks: Array) -> Array:
    """What 1 is worth in each column of each block."""
    peaks = np.maximum(blocks.max(-2, keepdims=True), -blocks.min(-2, keepdims=True))
    scales = np.maximum(column_norms(blocks) / COLUMN_NORM, peaks / ROW_NORM)
    return np.maximum(scales, np.finfo(np.float32).tiny)


def is_worthwhile(machine: Machine, depth: int, columns: int) -> bool:
    is_large = min(depth, columns) >= _SMALLEST_SIDE and depth * columns >= _FEWEST_WEIGHTS
    return is_large and pair_cost(machine) < 1


@offers
def _offer(machine: Machine, operands: Operands) -> Microkernel | None:
    weights = operands.float_weights() if operands.is_fast else None
    if weights is None or not is_worthwhile(machine, *weights.shape[-2:]) or not suit_scaling(weights):
        return None
    block = even_block(weights.shape[-2], _LONGEST_BLOCK, machine.lanes())
    return ScaledInt16.on(machine, F32, operands.columns, block=block, cost=pair_cost(machine))
