"""Attention's two products in int16, for `precision="fast"`.

Each query and each key is scaled by its norm, as in a matmul. Each value is scaled by its largest element,
and that scale moves into the key's weight, so that a hidden key adds exactly nothing whatever it holds. A
block's weights are then scaled, for each query, to a total at which no sum can overflow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.ir import Dim, DType, dims
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.emit.conversions import nearest_int32
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.isa.microkernels.int16_pairs import Int16Pairs, rounded_pair
from graphkiln.targets.cpu.isa.microkernels.scaled_int16 import COLUMN_NORM, ROW_NORM, ScaledInt16
from graphkiln.targets.cpu.isa.scaled_blocks import F32, TINY_SCALE, even_block
from graphkiln.targets.cpu.kernels.attention.many_queries import ManyQueries, Softening
from graphkiln.targets.cpu.kernels.attention.scores import Scores
from graphkiln.targets.cpu.kernels.matmul.row_conversion import converted_rows
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_INT = DType.INT32
_PEAK = ROW_NORM  # of a value or a weight
_TOTAL = COLUMN_NORM  # of a block's weights, so that times a peak it fits int32
_SCALES = 2  # words in front of a pair of values


def converted_operands(s: Scheduler, keys: Formula, values: Formula, is_needed: Dim) -> list[Formula]:
    """Keys as a matmul's rows, and values as `[..., pairs of keys, their two scales and the features]`."""
    machine, (*batch, count, features) = s.target.machine, values.shape
    block = even_block(depth := nominal(keys.shape[-1]), depth, machine.lanes())
    pairs = s.allocate(F32, (*batch, dims.ceil_div(count, 2), _SCALES + features))
    s.launch(PairValues(is_needed), [values], pairs)
    return [converted_rows(s, keys, ScaledInt16.on(machine, F32, block=block), is_needed), pairs]


@dataclass
class PairValues(CpuRoutine):
    is_needed: Dim

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (values,), (pairs,), width = kernel.operands, kernel.results, k.machine.lanes()
        features = nominal(values.shape[-1])
        for *head, pair in k.units(pairs.shape[:-1]):
            out, last = k.address(pairs, [*head, pair]), k.size(values.shape[-2]) - 1
            rows = [k.address(values, [*head, k.minimum(pair * 2 + n, last)]) for n in range(2)]
            peaks = [k.variable(0, _INT, width) for _ in rows]  # as integers, so that NaN is the largest
            for index, lanes in k.sweep(0, features, width):
                for row, peak in zip(rows, peaks, strict=True):
                    peak.value = peak.value.at_least(abs((row + index).load(lanes)).bits_as(_INT))
            scales = [peak.value.fold(Val.at_least).bits_as(F32).at_least(TINY_SCALE) for peak in peaks]
            out[0], out[1] = scales
            factors = [_PEAK / scale for scale in scales]
            for index, lanes in k.sweep(0, features, width):
                first, second = ((row + index).load(lanes) * x for row, x in zip(rows, factors, strict=True))
                (out + _SCALES + index).store(rounded_pair(first, second).bits_as(F32), lanes)
        return Work(dims.product(pairs.shape[:-1]) * self.is_needed, features + 40)


class Int16Queries(ManyQueries):
    def __init__(self, scores: Scores, result: Formula, keys: Formula, values: Formula) -> None:
        super().__init__(scores, result)
        self.keys, self.values = keys, values
        self.wholes = self.k.scratch(scores.features * self.tile.width, _INT)

    def _start(self, tile: Microkernel) -> None:
        k, lanes, depth = self.k, Lanes(tile.width), self.scores.depth
        peak, squares = (k.variable(start, F32, tile.width) for start in (TINY_SCALE, 0))
        for index in k.range(depth):
            peak.value = peak.value.at_least(abs((self.queries + index * tile.width).load(lanes)))
        inverse = 1 / peak.value
        for index in k.range(depth):
            x = (self.queries + index * tile.width).load(lanes) * inverse
            squares.value = x.fma(x, squares.value)
        self.query_scale = (squares.value.intrinsic("sqrt") / COLUMN_NORM).at_least(1 / ROW_NORM) * peak.value
        self._round_rows(self.queries, depth // 2, 1 / self.query_scale)
        self._update_sums(tile, lambda *_: k.number(0, F32).spread(tile.width))

    def _round_rows(self, rows: Pointer, pairs: Int, factor: Val) -> None:
        """In place: each two rows of floats become one of pairs."""
        width = factor.lanes
        for pair in self.k.range(pairs):
            first, second = ((rows + (pair * 2 + n) * width).load(Lanes(width)) * factor for n in range(2))
            (rows + pair * width).store(rounded_pair(first, second).bits_as(F32))

    def _round_weights(self, pairs: Int, factor: Val) -> None:
        """As `_round_rows`, but each takes the remainder of the last, or many small ones would all be 0."""
        k, width = self.k, factor.lanes
        running, rounded = k.variable(0, F32, width), k.variable(0, _INT, width)
        for pair in k.range(pairs):
            first, second = ((self.weights + (pair * 2 + n) * width).load(Lanes(width)) for n in range(2))
            middle = first.fma(factor, running.value)
            running.value = second.fma(factor, middle)
            low, high = nearest_int32(middle), nearest_int32(running.value)
            (self.weights + pair * width).store(
                (low - rounded.value & 0xFFFF | high - low << 16).bits_as(F32)
            )
            rounded.value = high

    def _prefetch_keys(self, position: Sequence[Int], count: Int) -> None:
        """The converted ones are dense, so the hardware does it."""

    def _multiply_keys(
        self, tile: Microkernel, head: Sequence[Int], start: Int, keys: Int, skip: int = 0
    ) -> None:
        header = ScaledInt16.on(self.k.machine, F32, block=0).header
        super()._multiply_keys(_in_pairs(tile), head, start, keys, header)

    def _raw_score(self, key: Sequence[Int], cell: Pointer, lanes: Lanes) -> Val:
        return cell.of(_INT).load(lanes).to(F32) * self.query_scale * self.k.address(self.keys, key)[0]

    def _add_values(
        self, tile: Microkernel, start: Sequence[Int], keys: Int, soften: Softening, done: Int
    ) -> None:
        k, (*head, first), pairs = self.k, start, (keys + 1) // 2
        largest, total = (k.variable(TINY_SCALE, F32, tile.width) for _ in range(2))
        for key in k.range(keys):
            cell = self.weights + key * tile.width
            weight = soften.weight(cell) * k.address(self.values, [*head, (first + key) // 2])[key % 2]
            cell.store(weight)
            largest.value, total.value = largest.value.at_least(weight), total.value + weight
        (self.weights + keys * tile.width).store(k.number(0, F32), Lanes(tile.width))  # to make up a pair
        unit = (largest.value * (1 / _PEAK)).at_least(total.value * (1 / _TOTAL))
        self._round_weights(pairs, 1 / unit)
        values = k.address(self.values, [*head, first // 2]) + _SCALES
        following = [*head, first + keys], [*head, first // 2 + pairs]
        self._multiply_values(_in_pairs(tile), values, pairs, self.wholes, 0, *following)
        scale = unit * (1 / _PEAK)

        def updated(row: Val, index: Int) -> Val:
            return (self.wholes + index).load(Lanes(tile.width)).to(F32).fma(scale, row * soften.decay)

        self._update_sums(tile, updated)


def _in_pairs(tile: Microkernel) -> Microkernel:
    return Int16Pairs(dtype=_INT, panel_dtype=_INT, lanes=tile.lanes, vectors=tile.vectors)
