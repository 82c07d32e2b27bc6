"""Attention as one kernel with an online softmax, so that memory stays linear in the sequence length.

Many queries go a panel at a time, transposed: each lane is a query. Keys and values are then read in place
as the left operands of the register tile, and softmax needs no work across lanes. A few queries go one at a
time, with vectors along the features.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from graphkiln.ir import Dim, Node, dims
from graphkiln.ops import Attention
from graphkiln.schedule.expressions import Result
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.emit.transcendental import exp_of_negative
from graphkiln.targets.cpu.isa.machine import CACHE_LINE
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.maps.transposition import Matrix, transpose
from graphkiln.targets.cpu.kernels.matmul.tile import (
    TABLE_WIDTH,
    Left,
    Prefetch,
    by_height,
    multiply,
    multiply_transposed,
    point_at_rows,
)
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer, is_multiple

_TILES_IN_BLOCK = 22  # of keys: their scores against a panel of queries about fill the first cache
_FEW_QUERIES = 3
_MAX_FEATURES = 512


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
        self.microkernel = Microkernel.on(k.machine, self.dtype)
        self.lanes, self.width = Lanes(self.microkernel.lanes), self.microkernel.width
        self.block = _TILES_IN_BLOCK * self.microkernel.rows
        self.weights = k.scratch((self.block + self.microkernel.rows) * self.width, self.dtype)

    def write(self) -> Work:
        k, panels = self.k, dims.ceil_div(self.query_count, self.width)
        queries, is_few = k.size(self.query_count), dims.less(self.query_count, _FEW_QUERIES + 1)
        for *head, panel in k.units([*self.batch, panels]):
            for few in k.either(k.holds(is_few)):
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
        even = dims.ceil_div(total, dims.maximum(dims.ceil_div(total, self.block), 1))
        size = k.size(dims.maximum(dims.ceil_div(even, self.microkernel.rows), 1) * self.microkernel.rows)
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
        k, step, most = self.k, self.lanes.width, self.microkernel.vectors
        if isinstance(total := self.query_count, int):
            first_and_last = min(total, self.width), total % self.width
            cases = sorted({math.ceil(queries / step) for queries in first_and_last if queries})
        else:
            cases = sorted({1, 2, most})
        queries, sums = (k.scratch(rows * self.width, self.dtype) for rows in (self.depth, self.features))
        needed, pitch = k.number((count + step - 1) // step), k.number(cases[-1] * step)
        for case in cases[:-1]:
            pitch = needed.eq(case).select(case * step, pitch)

        def rows_of(x: Formula) -> Matrix:
            return Matrix(k.address(x, [*head, first]), k.size(x.strides[-2]))

        self._prefetch(head, first, count)
        with k.if_(pitch > count):  # the unused lanes must hold numbers that are quick to multiply
            for index in k.range(0, self.depth * pitch, step):
                (queries + index).store(k.number(0, self.dtype), self.lanes)
        transpose(k, rows_of(self.q), Matrix(queries, pitch), count, self.depth)
        is_full = isinstance(self.query_count, int) and is_multiple(self.query_count, step)
        for vectors in k.switch(needed, cases):
            used = k.first_lanes(vectors * step if is_full else count, vectors * step)
            self._attend(head, first, used, queries, sums)
        transpose(k, Matrix(sums, pitch), rows_of(self.result), self.features, count)

    def _prefetch(self, head: Sequence[Int], first: Int, count: Int) -> None:
        """Short rows that lie far apart would otherwise miss the cache one after another."""
        k, keys = self.k, self.k.size(dims.minimum(self.key_count, self.block))
        for tensor, start, rows in (
            (self.q, first, count),
            (self.keys, 0, keys),
            (self.values, 0, keys),
            (self.result, first, count),
        ):
            for row in k.range(rows):
                for element in range(0, nominal(tensor.shape[-1]), CACHE_LINE // self.dtype.itemsize):
                    (k.address(tensor, [*head, start + row]) + element).prefetch()

    def _attend(self, head: Sequence[Int], first: Int, used: Lanes, queries: Pointer, sums: Pointer) -> None:
        """`queries` and `sums` have a row for each feature, which is one wide vector."""
        k, pitch, table = self.k, used.width, self.k.stack(TABLE_WIDTH)
        peak, total = (k.variable(start, self.dtype, pitch) for start in (-math.inf, 0))

        tile = replace(self.microkernel, vectors=pitch // self.lanes.width)

        def update_sums(change: Callable[[Val], Val]) -> None:
            for feature in k.range(self.features):
                (sums + feature * pitch).store(change((sums + feature * pitch).load(Lanes(pitch))))

        for start, keys in self._key_blocks():
            for key in k.range(0, keys, tile.rows):
                rows = k.address(self.keys, [*head, start + key])
                point_at_rows(k, tile.rows, table, rows, k.size(self.keys.strides[-2]), keys - key - 1)
                multiply(k, tile, Left(table, 1, self.depth), queries, self.weights + key * pitch)
            decay = self._soften([*head, first], used, start, keys, peak, total)
            with k.if_(k.number(start) > 0):
                update_sums(decay.__mul__)
            values, spacing = k.address(self.values, [*head, start]), k.size(self.values.strides[-2])
            for feature in k.range(0, self.features, tile.rows):
                ahead = self._line_of_next_block([*head, start + keys], k.number(feature // tile.rows))
                for part in by_height(k, tile, k.minimum(self.features - feature, tile.rows), self.features):
                    rows = sums + feature * pitch
                    multiply_transposed(
                        k, part, values + feature, spacing, keys, self.weights, rows, start, ahead
                    )
        share, is_zero = self._share(total.value)
        update_sums(lambda row: is_zero.select(0, row * share))

    def _line_of_next_block(self, position: Sequence[Int], line: Val) -> Prefetch:
        """One cache line of each of the next keys; lines past their last are those of the values."""
        k, item = self.k, self.dtype.itemsize
        key_lines, value_lines = (-(-size * item // CACHE_LINE) for size in (self.depth, self.features))
        is_key = line < key_lines
        keys = k.address(self.keys, position)
        values = k.address(self.values, position)
        start = is_key.select(keys.address, values.address - key_lines * CACHE_LINE)
        pace = is_key.select(*(k.size(x.strides[-2] * item) for x in (self.keys, self.values)))
        return Prefetch(k.pointer(start + line.at_most(key_lines + value_lines - 1) * CACHE_LINE), pace)

    def _soften(
        self, position: Sequence[Int], used: Lanes, start: Int, keys: Int, peak: Variable, total: Variable
    ) -> Val:
        """Turn a block's scores into weights. Gives the factor that the earlier sums shrink by."""
        k, lanes, earlier = self.k, Lanes(used.width), peak.value
        for key in k.range(keys):
            cell = self.weights + key * lanes.width
            score = self._adjusted(
                [*position, start + key], len(position) - 1, position[-1], used, cell.load(lanes)
            )
            cell.store(score)
            peak.value = peak.value.at_least(score)
        reference = self._finite(peak.value)
        decay = exp_of_negative(earlier - reference)
        total.value *= decay
        for key in k.range(keys):
            cell = self.weights + key * lanes.width
            weight = exp_of_negative(cell.load(lanes) - reference)
            cell.store(weight)
            total.value += weight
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
