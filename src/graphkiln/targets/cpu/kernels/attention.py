"""Attention as one kernel with an online softmax, so that memory stays linear in the sequence length.

Many queries go a panel at a time, transposed: each lane is a query. Keys and values are then read in place
as the left operands of the register tile, and softmax needs no work across lanes. A few queries go one at a
time, with vectors along the features.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphkiln.ir import Dim, DType, Node, dims
from graphkiln.ops import Attention
from graphkiln.schedule.expressions import Result
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.code import Function, Int, Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.code.transcendental import exp_of_negative
from graphkiln.targets.cpu.code.values import transposed
from graphkiln.targets.cpu.kernels.tile import (
    TABLE_WIDTH,
    TILE_ROWS,
    Left,
    Tile,
    heights,
    multiply,
    point_at_rows,
)
from graphkiln.targets.cpu.line import Line
from graphkiln.targets.cpu.policy import lowers
from graphkiln.targets.cpu.writer import CpuRoutine, Work, Writer

_KEYS_IN_BLOCK = 22 * TILE_ROWS
_FEW_QUERIES = 3
_MAX_FEATURES = 512


def _turn(f: Function, dtype: DType) -> None:
    """Transpose a matrix. The destination's rows are written only as far as the source has rows."""
    source, source_pitch = f.pointer_parameter(dtype), f.integer_parameter()
    destination, pitch = f.pointer_parameter(dtype), f.integer_parameter()
    rows, columns, side = f.integer_parameter(), f.integer_parameter(), f.machine.lanes(dtype)
    block = f.stack(side * side, dtype)
    for top in f.range(0, rows, side):
        height = (rows - top).at_most(side)
        for left in f.range(0, columns, side):
            width = (columns - left).at_most(side)
            along, down, corner = (
                f.first_lanes(width, side),
                f.first_lanes(height, side),
                source + top * source_pitch + left,
            )
            vectors = [(corner + (height - 1).at_most(row) * source_pitch).load(along) for row in range(side)]
            for row, vector in enumerate(transposed(vectors)):
                (block + row * side).store(vector)
            for line in f.range(width):
                (destination + (left + line) * pitch + top).store(
                    (block + line * side).load(Lanes(side)), down
                )


@dataclass
class FlashAttention(CpuRoutine):
    """Operands: queries, keys, values, and the adjusted scores as a formula of `Result`."""

    zero_nan: bool

    def write(self, k: Writer, kernel: Kernel) -> Work:
        return _AttentionWriter(k, self, kernel).write()


class _AttentionWriter:
    def __init__(self, k: Writer, routine: FlashAttention, kernel: Kernel) -> None:
        self.k, self.zero_nan = k, routine.zero_nan
        (self.q, self.keys, self.values, self.scores), (self.result,) = kernel.operands, kernel.results
        *self.batch, self.query_count, self.key_count = self.scores.shape
        self.depth, self.features = nominal(self.q.shape[-1]), nominal(self.values.shape[-1])
        self.dtype = self.q.dtype
        self.lanes = Lanes(k.machine.lanes(self.dtype))
        self.width = k.machine.tile_vectors * self.lanes.width
        self.weights = k.scratch((_KEYS_IN_BLOCK + TILE_ROWS) * self.width, self.dtype)

    def write(self) -> Work:
        k, panels = self.k, dims.ceil_div(self.query_count, self.width)
        queries, is_few = k.size(self.query_count), dims.less(self.query_count, _FEW_QUERIES + 1)
        for *head, panel in k.units([*self.batch, panels]):
            for few in k.either(
                bool(is_few) if isinstance(is_few, int) else k.number(queries) <= _FEW_QUERIES
            ):
                if few:
                    for query in k.range(queries):
                        self._one_query(head, query)
                else:
                    self._panel(head, panel * self.width, k.minimum(queries - panel * self.width, self.width))
        products = self.key_count * (self.depth + self.features)
        vectors = dims.ceil_div(dims.minimum(self.query_count, self.width), self.lanes.width)
        heads = dims.product(self.batch)
        return Work(heads * panels, products * vectors, 2 * heads * self.query_count * products)

    def _key_blocks(self) -> Iterator[tuple[Int, Int]]:
        """Blocks of about equal size: each one's first key, and how many it has."""
        k, total = self.k, self.key_count
        even = dims.ceil_div(total, dims.maximum(dims.ceil_div(total, _KEYS_IN_BLOCK), 1))
        size = k.size(dims.maximum(dims.ceil_div(even, TILE_ROWS), 1) * TILE_ROWS)
        for start in k.range(0, k.size(total), size):
            yield start, k.minimum(k.size(total) - start, size)

    def _adjusted(self, position: Sequence[Int], axis: int, index: Int, lanes: Lanes, raw: Val) -> Val:
        expression = self.scores.expression
        return Line(self.k, position, axis, expression).value(
            expression, index, lanes, {Result(self.dtype): raw}
        )

    def _share(self, total: Val) -> tuple[Val, Val]:
        """The factor that normalises a query's sums, and whether they count as zeros instead."""
        is_void = self.k.number(self.k.size(self.key_count)).eq(0)
        return 1 / total, is_void | ~(total > 0) if self.zero_nan else is_void

    @staticmethod
    def _finite(peak: Val) -> Val:
        """While every key so far is masked, any finite reference will do."""
        return peak.eq(-math.inf).select(0, peak)

    # Many queries

    def _panel(self, head: Sequence[Int], first: Int, count: Int) -> None:
        k, lanes, dtype, step = self.k, self.lanes, self.dtype, self.lanes.width
        queries, sums = (
            k.scratch(self.depth * self.width, dtype),
            k.scratch(self.features * self.width, dtype),
        )
        peaks, totals, turn = (
            k.scratch(self.width, dtype),
            k.scratch(self.width, dtype),
            k.unit.shared(_turn, dtype),
        )
        vectors = (count + step - 1) // step
        if not isinstance(self.query_count, int) and k.machine.tile_vectors > 3:
            vectors = k.number(vectors).eq(3).select(4, vectors)
        pitch = vectors * step
        with k.if_(k.number(count) < pitch):  # the unused lanes must hold numbers that are quick to multiply
            for index in k.range(0, self.depth * pitch, step):
                (queries + index).store(k.number(0, dtype), lanes)
        k.call(
            turn,
            k.address(self.q, [*head, first]),
            k.size(self.q.strides[-2]),
            queries,
            pitch,
            count,
            self.depth,
        )
        for column in k.range(0, pitch, step):
            (peaks + column).store(k.number(-math.inf, dtype), lanes)
            (totals + column).store(k.number(0, dtype), lanes)

        table = k.stack(TABLE_WIDTH)
        for start, keys in self._key_blocks():
            for key in k.range(0, keys, TILE_ROWS):
                rows = k.address(self.keys, [*head, start + key])
                point_at_rows(k, table, rows, k.size(self.keys.strides[-2]), keys - key - 1)
                self._multiply(
                    TILE_ROWS, vectors, Left(table, 1, self.depth), queries, self.weights + key * pitch, 0
                )
            for column in k.range(0, pitch, step):
                used = k.first_lanes(count - column, step) if self._is_ragged() else lanes
                decay = self._soften(head, first + column, used, start, keys, column, pitch, peaks, totals)
                with k.if_(k.number(start) > 0):
                    for feature in k.range(self.features):
                        cell = sums + feature * pitch + column
                        cell.store(cell.load(lanes) * decay)
            left = Left(table, 1, keys, 0, k.size(self.values.strides[-2]))
            for feature in k.range(0, self.features, TILE_ROWS):
                point_at_rows(k, table, k.address(self.values, [*head, start]) + feature, 1)
                for height in k.switch(k.minimum(self.features - feature, TILE_ROWS), heights(self.features)):
                    self._multiply(height, vectors, left, self.weights, sums + feature * pitch, start)

        for column in k.range(0, pitch, step):
            share, is_zero = self._share((totals + column).load(lanes))
            for feature in k.range(self.features):
                cell = sums + feature * pitch + column
                cell.store(is_zero.select(0, cell.load(lanes) * share))
        k.call(
            turn,
            sums,
            pitch,
            k.address(self.result, [*head, first]),
            k.size(self.result.strides[-2]),
            self.features,
            count,
        )

    def _is_ragged(self) -> bool:
        return not isinstance(self.query_count, int) or self.query_count % self.lanes.width != 0

    def _multiply(
        self, rows: int, vectors: Int, left: Left, panel: Pointer, sums: Pointer, accumulates: Int
    ) -> None:
        most, count = self.k.machine.tile_vectors, self.query_count
        if isinstance(count, int):
            cases = {
                -(-part // self.lanes.width) for part in (min(count, self.width), count % self.width) if part
            }
        else:
            cases = {1, 2, most}
        for case in self.k.switch(vectors, sorted(cases, reverse=True)):
            multiply(self.k, Tile(rows, case, self.dtype, self.dtype), left, panel, sums, accumulates)

    def _soften(
        self, head: Sequence[Int], query: Int, used: Lanes, start: Int, keys: Int, column: Int, pitch: Int,
        peaks: Pointer, totals: Pointer,
    ) -> Val:  # fmt: skip
        """Turn one vector of queries' scores into weights. Gives the factor for their earlier sums."""
        k, lanes = self.k, self.lanes
        earlier = (peaks + column).load(lanes)
        peak = k.variable(earlier)
        for key in k.range(keys):
            cell = self.weights + key * pitch + column
            score = self._adjusted([*head, 0, start + key], len(head), query, used, cell.load(lanes))
            cell.store(score)
            peak.value = peak.value.at_least(score)
        reference = self._finite(peak.value)
        decay = exp_of_negative(earlier - reference)
        total = k.variable((totals + column).load(lanes) * decay)
        for key in k.range(keys):
            cell = self.weights + key * pitch + column
            weight = exp_of_negative(cell.load(lanes) - reference)
            cell.store(weight)
            total.value += weight
        (peaks + column).store(peak.value)
        (totals + column).store(total.value)
        return decay

    # Few queries

    def _pieces(self, length: int) -> list[tuple[int, Lanes]]:
        step = self.lanes.width
        return [(start, self.k.first_lanes(length - start, step)) for start in range(0, length, step)]

    def _one_query(self, head: Sequence[Int], query: Int) -> None:
        k, dtype, step = self.k, self.dtype, self.lanes.width
        inward, outward = self._pieces(self.depth), self._pieces(self.features)
        asked = [(k.address(self.q, [*head, query]) + at).load(lanes) for at, lanes in inward]
        sums = [k.variable(0, dtype, step) for _ in outward]
        peak, total = k.variable(-math.inf, dtype), k.variable(0, dtype)
        for start, keys in self._key_blocks():
            for key in k.range(keys):
                row, product = k.address(self.keys, [*head, start + key]), k.number(0, dtype)
                for vector, (at, lanes) in zip(asked, inward, strict=True):
                    product = vector.fma((row + at).load(lanes), product)
                self.weights[key] = product.fold(Val.__add__)
            decay = self._soften_row([*head, query, 0], start, keys, peak, total)
            for accumulator in sums:
                accumulator.value *= decay
            for key in k.range(keys):
                row, weight = k.address(self.values, [*head, start + key]), self.weights[key]
                for accumulator, (at, lanes) in zip(sums, outward, strict=True):
                    accumulator.value = (row + at).load(lanes).fma(weight, accumulator.value)
        share, is_zero = self._share(total.value)
        for accumulator, (at, lanes) in zip(sums, outward, strict=True):
            (k.address(self.result, [*head, query]) + at).store(
                is_zero.select(0, accumulator.value * share), lanes
            )

    def _soften_row(
        self, position: Sequence[Int], start: Int, keys: Int, peak: Variable, total: Variable
    ) -> Val:
        k, lanes, earlier = self.k, self.lanes, peak.value
        peaks, totals = k.variable(earlier, lanes=lanes.width), k.variable(0, self.dtype, lanes.width)
        for key in k.range(0, keys, lanes.width):
            used, cell = k.first_lanes(keys - key, lanes.width), self.weights + key
            score = self._adjusted(position, len(position) - 1, start + key, used, cell.load(used))
            score = score if used.mask is None else used.mask.select(score, -math.inf)
            cell.store(score)
            peaks.value = peaks.value.at_least(score)
        peak.value = peaks.value.fold(Val.at_least)
        reference = self._finite(peak.value)
        for key in k.range(0, keys, lanes.width):
            weight = exp_of_negative((self.weights + key).load(lanes) - reference)
            (self.weights + key).store(weight)
            totals.value += weight
        decay = exp_of_negative(earlier - reference)
        total.value = total.value.fma(decay, totals.value.fold(Val.__add__))
        return decay


@lowers(Attention)
def _lower_attention(s: Scheduler, node: Node) -> Formula | list[Formula]:
    tensors, operands, output = node.inputs[:3], node.inputs[3:], node.output
    sizes: list[Dim] = [x.shape[-1] for x in tensors]
    if not all(isinstance(size, int) and 0 < size <= _MAX_FEATURES for size in sizes):
        return s.expand(node)
    wide, batch, scores = output.dtype.wide, output.shape[:-2], node.op.adjust.inputs[0]
    q, keys, values = (s.contiguous(x, -1, wide).broadcast((*batch, *x.shape[-2:])) for x in tensors)
    for x in operands:
        if s.repeatable(x).is_stored:
            s.contiguous(x, -2)  # lanes are queries
    masks = [s[x] for x in operands]
    (adjusted,) = s.add_graph(node.op.adjust, [Formula(scores.shape, Result(wide)), *masks], lazy=True)
    order = [*(axis for axis in q.order() if axis != q.rank - 1), q.rank - 1]
    result = s.result_for(output, order)
    s.launch(FlashAttention(node.op.zero_nan), [q, keys, values, adjusted], result)
    return result.cast(output.dtype)
