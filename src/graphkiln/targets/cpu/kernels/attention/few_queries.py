"""Attention for a few queries, as in a decoder's step, where reading the keys and values takes the time.

    for each part of the keys that a query can see:            parts may run on different threads
        for each block of the part, and all the heads that share its keys:
            scores = adjust(query @ keys[block].T), with vectors along the features
            update the peak, the total and the sums, as in `many_queries.py`
    join the parts: each is weighed by exp(its peak - the highest)

The number of parts follows from the shapes alone, so the threads change no result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphkiln.ir import Dim, DType, dims
from graphkiln.schedule.expressions import loads
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.emit.transcendental import exp_of_negative
from graphkiln.targets.cpu.emit.values import sum_of_each
from graphkiln.targets.cpu.isa.machine import CACHE_LINE
from graphkiln.targets.cpu.kernels.attention.scores import Scores, finite
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

FEW_QUERIES = 3  # more than this fill enough of a vector's lanes to go as a panel
_KEYS_IN_PART = 256  # at least: enough to repay a thread's start and the join
_MOST_PARTS = 16  # with a few heads, enough for 64 cores
_BLOCK = 16  # keys: so few that both keys and values are read almost without a pause
_MOST_KEYS_TOGETHER = 4  # each needs a register for its address
_MOST_VECTORS_TOGETHER = 8  # of a value: enough sums to keep both multipliers busy
_PEAK, _TOTAL = -2, -1  # where a part keeps them, counting back from the end of its sums


def part_count(keys: Dim) -> Dim:
    return dims.clamp(keys // _KEYS_IN_PART, 1, _MOST_PARTS)


class FewQueries:
    """`parts` is `[..., queries, parts, features and two more]`, or None if there is never more than one."""

    def __init__(self, scores: Scores, result: Formula, parts: Formula | None) -> None:
        self.k, self.scores, self.result, self.parts = scores.k, scores, result, parts
        self.lanes, self.part_count = scores.microkernel.lanes, part_count(scores.key_count)
        shares_keys = scores.batch and scores.keys.strides[-3] == scores.values.strides[-3] == 0
        sharers = scores.batch[-1] if shares_keys and isinstance(scores.batch[-1], int) else 1
        self.heads = max(n for n in range(1, scores.microkernel.rows + 1) if sharers % n == 0)
        self.sums_per_head = self.k.machine.registers // (self.heads + 1)  # each has an operand too
        self.pitch = -(-scores.features // self.lanes) * self.lanes
        self.weights, self.sums = (self.k.scratch(self.heads * n, scores.dtype) for n in (_BLOCK, self.pitch))
        self.softmax = self.k.scratch(self.heads * 2, scores.dtype)  # each head's peak and total

    @property
    def groups(self) -> list[Dim]:
        """The batch, with heads that go together as one."""
        return [*self.scores.batch[:-1], *(size // self.heads for size in self.scores.batch[-1:])]

    def write(self, group: Sequence[Int], query: Int, part: Int) -> None:
        k, scores, group = self.k, self.scores, self.scores.enter(group)

        def head(number: Int) -> list[Int]:
            return [*group[:-1], *(index * self.heads + number for index in group[-1:]), query]

        first, stop = self._visible_keys(head)
        parts = k.size(self.part_count)
        length = k.maximum((stop - first + parts - 1) // parts, _KEYS_IN_PART)
        first, stop = first + part * length, k.minimum(first + (part + 1) * length, stop)
        for number in k.range(self.heads):
            self.softmax[2 * number], self.softmax[2 * number + 1] = -math.inf, 0
        for index in k.range(0, self.heads * self.pitch, self.lanes):
            (self.sums + index).store(k.number(0, scores.dtype), Lanes(self.lanes))
        for start in k.range(first, stop, _BLOCK):
            count, place = k.minimum(stop - start, _BLOCK), [*head(0)[:-1], start]
            self._multiply_keys([k.address(scores.queries, head(n)) for n in range(self.heads)], place, count)
            for number in k.range(self.heads):
                self._soften(number, head(number), start, count)
            self._add_values(place, count)
        for number in k.range(self.heads):
            self._finish(number, head(number), part)

    def _visible_keys(self, head: Callable[[Int], list[Int]]) -> tuple[Int, Int]:
        """Scans in from both ends. A query that sees no key weighs the hidden ones, so needs them all."""
        k, scores, total, width = self.k, self.scores, self.scores.key_stop, self.lanes
        if not scores.may_hide:
            return 0, total
        varies = self.heads > 1 and any(x.strides[-3] != 0 for x in loads(scores.hidden.expression))
        first, stop = k.variable(total), k.variable(0)
        for number in k.range(self.heads if varies else 1):
            position = [*head(number), 0]
            low, high = k.variable(0), k.variable((total + width - 1) // width * width)
            for end, move, offset in ((low, width, 0), (high, -width, -width)):
                is_found = k.variable(False, DType.BOOL)
                with k.while_(lambda: ~is_found.value & (low.value < high.value)):
                    key = end.value + offset
                    lanes = k.first_lanes(total - key, width)
                    is_found.value = scores.is_visible(position, len(position) - 1, key, lanes).any()
                    end.value += is_found.value.select(0, move)
            is_blind = low.value >= high.value
            first.value = first.value.at_most(is_blind.select(0, low.value))
            stop.value = stop.value.at_least(is_blind.select(total, high.value.at_most(total)))
        return first.value, stop.value

    def _multiply_keys(self, queries: Sequence[Pointer], start: Sequence[Int], count: Int) -> None:
        """Several keys at once, which share the work of summing their lanes."""
        k, scores, (*head, first) = self.k, self.scores, start
        together = min(_MOST_KEYS_TOGETHER, self.lanes, 1 << self.sums_per_head.bit_length() - 1)
        for key in k.range(0, count, together):
            places = [[*head, first + k.minimum(key + n, count - 1)] for n in range(together)]
            rows = [k.address(scores.keys, place) for place in places]
            sums = [[k.variable(0, scores.dtype, self.lanes) for _ in rows] for _ in queries]
            self._prefetch(start, key // together, 0, _BLOCK // together)
            for index, lanes in k.sweep(0, scores.depth, self.lanes):
                vectors = [(row + index).load(lanes) for row in rows]
                for query, totals in zip(queries, sums, strict=True):
                    asked = (query + index).load(lanes)
                    for total, vector in zip(totals, vectors, strict=True):
                        total.value = asked.fma(vector, total.value)
            for number, totals in enumerate(sums):
                (self.weights + number * _BLOCK + key).store(sum_of_each([x.value for x in totals]))

    def _prefetch(self, start: Sequence[Int], trip: Int, half: int, trips: int) -> None:
        """One trip's share of half the next block. Memory gives its full speed only to steady runs."""
        *head, first = start
        for tensor in (self.scores.keys, self.scores.values):
            elements = CACHE_LINE // tensor.dtype.itemsize
            in_row = -(-nominal(tensor.shape[-1]) // elements)
            count = -(-in_row * _BLOCK // (2 * trips))
            for line in (trip * count + n for n in range(count)):
                key = first + _BLOCK + half * _BLOCK // 2 + line // in_row
                (self.k.address(tensor, [*head, key]) + line % in_row * elements).prefetch()

    def _soften(self, number: Int, position: Sequence[Int], start: Int, count: Int) -> None:
        """Turn one head's scores into weights, and shrink its earlier sums to match."""
        k, used, cells = self.k, self.k.first_lanes(count, _BLOCK), self.weights + number * _BLOCK
        earlier, total = self.softmax[2 * number], self.softmax[2 * number + 1]
        scores = self.scores.adjust([*position, 0], len(position), start, used, cells.load(used))
        scores = scores if used.mask is None else used.mask.select(scores, -math.inf)
        peak = earlier.spread(_BLOCK).at_least(scores).fold(Val.at_least)
        weights, decay = exp_of_negative(scores - finite(peak)), exp_of_negative(earlier - finite(peak))
        cells.store(weights)
        total = total.fma(decay, weights.fold(Val.__add__))
        self.softmax[2 * number], self.softmax[2 * number + 1] = peak, total
        for index in k.range(0, self.pitch, self.lanes):
            sums = self.sums + number * self.pitch + index
            sums.store(sums.load(Lanes(self.lanes)) * decay)

    def _add_values(self, start: Sequence[Int], count: Int) -> None:
        k, scores, (*head, first) = self.k, self.scores, start
        width = min(self.sums_per_head, _MOST_VECTORS_TOGETHER) * self.lanes
        for feature in (passes := range(0, scores.features, width)):
            pieces = range(feature, min(feature + width, scores.features), self.lanes)
            cells = [
                [self.sums + (number * self.pitch + at) for at in pieces] for number in range(self.heads)
            ]
            sums = [[k.variable(cell.load(Lanes(self.lanes))) for cell in row] for row in cells]
            for key in k.range(count):
                self._prefetch(start, feature // width * _BLOCK + key, 1, len(passes) * _BLOCK)
                row = k.address(scores.values, [*head, first + key])
                vectors = [(row + at).load(k.first_lanes(scores.features - at, self.lanes)) for at in pieces]
                for number, totals in enumerate(sums):
                    weight = self.weights[number * _BLOCK + key]
                    for total, vector in zip(totals, vectors, strict=True):
                        total.value = vector.fma(weight, total.value)
            for cell, total in zip(itertools.chain(*cells), itertools.chain(*sums), strict=True):
                cell.store(total.value)

    def _finish(self, number: Int, position: Sequence[Int], part: Int) -> None:
        k, scores, sums = self.k, self.scores, self.sums + number * self.pitch
        peak, total = self.softmax[2 * number], self.softmax[2 * number + 1]
        for is_whole in k.either(k.holds(dims.equal(self.part_count, 1))):
            if is_whole:
                out, (share, is_zero) = k.address(self.result, position), scores.share(total)
            else:
                assert self.parts
                out, end = k.address(self.parts, [*position, part]), nominal(self.parts.shape[-1])
                out[end + _PEAK], out[end + _TOTAL] = peak, total
            for index, lanes in k.sweep(0, scores.features, self.lanes):
                vector = (sums + index).load(lanes)
                (out + index).store(is_zero.select(0, vector * share) if is_whole else vector, lanes)


@dataclass
class JoinAttention(CpuRoutine):
    """Joins the parts that `FewQueries` left. It has work only if there are few queries and several parts."""

    zero_nan: bool
    is_needed: Dim

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (parts,), (result,) = kernel.operands, kernel.results
        *rows, count, end = (*parts.shape[:-1], nominal(parts.shape[-1]))
        shares, features = k.stack(_MOST_PARTS, parts.dtype), nominal(result.shape[-1])
        for position in k.units(rows):
            peak, total = k.variable(-math.inf, parts.dtype), k.variable(0, parts.dtype)
            for part in k.range(k.size(count)):
                peak.value = peak.value.at_least(k.address(parts, [*position, part])[end + _PEAK])
            for part in k.range(k.size(count)):
                own = k.address(parts, [*position, part])
                shares[part] = share = exp_of_negative(own[end + _PEAK] - finite(peak.value))
                total.value = own[end + _TOTAL].fma(share, total.value)
            is_zero = ~(total.value > 0) & self.zero_nan
            for index, lanes in k.sweep(0, features, k.machine.lanes(parts.dtype)):
                sums = k.variable(0, parts.dtype, lanes.width)
                for part in k.range(k.size(count)):
                    vector = (k.address(parts, [*position, part]) + index).load(lanes)
                    sums.value = vector.fma(shares[part], sums.value)
                out = k.address(result, position) + index
                out.store(is_zero.select(0, sums.value / total.value), lanes)
        return Work(dims.product(rows) * self.is_needed, count * (features // 4 + 20))
