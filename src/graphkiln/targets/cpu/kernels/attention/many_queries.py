"""Attention for a panel of queries at a time, with an online softmax: memory stays linear in the length.

    for each block of the keys that some query of the panel can see:
        scores = adjust(keys[block] @ queries)
        peak = max(peak, scores);  weights = exp(scores - peak);  decay = exp(old peak - peak)
        sums = sums * decay + values[block].T @ weights;  total = total * decay + sum(weights)
    result = sums / total

The queries are transposed, so that each lane of a vector is one query. Keys and values are then read in place
as the left operands of the register tile, and softmax needs no work across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphkiln.ir import DType
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.emit.transcendental import exp_of_negative
from graphkiln.targets.cpu.isa.machine import CACHE_LINE
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.attention.scores import Scores, finite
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
from graphkiln.targets.cpu.kernels.writer import is_multiple


class ManyQueries:
    """`queries`, `weights` and `sums` have a row for each feature or key. A row is one wide vector."""

    def __init__(self, scores: Scores, result: Formula) -> None:
        self.k, self.scores, self.result = scores.k, scores, result
        self.keys, self.values, self.tile = scores.keys, scores.values, scores.microkernel
        self.queries, self.weights, self.sums = (
            self.k.scratch(rows * self.tile.width, scores.dtype)
            for rows in (scores.depth, scores.block + self.tile.rows, scores.features)
        )

    def write(self, head: Sequence[Int], first: Int) -> None:
        k, scores, step, width = self.k, self.scores, self.tile.lanes, self.tile.width
        total, count = scores.fixed_queries, k.minimum(scores.query_stop - first, width)
        if isinstance(total, int):
            cases = sorted({math.ceil(n / step) for n in (min(total, width), total % width) if n})
        else:
            cases = sorted({1, 2, self.tile.vectors})
        needed, pitch = k.number((count + step - 1) // step), k.number(cases[-1] * step)
        for case in cases[:-1]:
            pitch = needed.eq(case).select(case * step, pitch)

        def rows_of(x: Formula) -> Matrix:
            return Matrix(k.address(x, [*head, first]), k.size(x.strides[-2]))

        seen = self._visible_keys([*head, first], count)
        self._prefetch(head, first, count, *seen)
        with k.if_(pitch > count):  # the unused lanes must hold numbers that are quick to multiply
            for index in k.range(0, scores.depth * pitch, step):
                (self.queries + index).store(k.number(0, scores.dtype), Lanes(step))
        transpose(k, rows_of(scores.queries), Matrix(self.queries, pitch), count, scores.depth)
        is_full = isinstance(total, int) and is_multiple(total, step)
        for vectors in k.switch(needed, cases):
            used = k.first_lanes(vectors * step if is_full else count, vectors * step)
            self._attend(replace(self.tile, vectors=vectors), head, first, used, *seen)
        transpose(k, Matrix(self.sums, pitch), rows_of(self.result), scores.features, count)

    def _visible_keys(self, position: Sequence[Int], count: Int) -> tuple[Int, Int]:
        """Scans in from both ends. A query that sees no key weighs the hidden ones, so needs them all."""
        k, scores, total = self.k, self.scores, self.scores.key_stop
        if not scores.may_hide:
            return 0, total
        used, key, first = k.first_lanes(count, self.tile.width), k.variable(0), k.variable(total)
        is_blind = k.variable(True if used.mask is None else used.mask, DType.BOOL, used.width)

        def sees(key: Val) -> Val:
            return scores.is_visible([*position, key], len(position) - 1, position[-1], used)

        with k.while_(lambda: (key.value < total) & is_blind.value.any()):
            visible = sees(key.value)
            first.value = visible.any().select(first.value.at_most(key.value), first.value)
            is_blind.value &= ~visible
            key.value += 1
        stop = k.variable(total)
        with k.while_(lambda: key.value < stop.value):
            is_seen = sees(stop.value - 1).any()
            key.value, stop.value = is_seen.select(total, key.value), stop.value - (~is_seen).to(DType.INT64)
        return is_blind.value.any().select(0, first.value & -2), stop.value  # even, for keys that go in pairs

    def _prefetch(self, head: Sequence[Int], first: Int, count: Int, first_key: Int, stop: Int) -> None:
        """Short rows that lie far apart would otherwise miss the cache one after another."""
        k = self.k
        self._prefetch_rows(self.scores.queries, [*head, first], count)
        self._prefetch_keys([*head, first_key], k.minimum(stop - first_key, self.scores.block))
        self._prefetch_rows(self.result, [*head, first], count)

    def _prefetch_keys(self, position: Sequence[Int], count: Int) -> None:
        for tensor in (self.keys, self.values):
            self._prefetch_rows(tensor, position, count)

    def _prefetch_rows(self, tensor: Formula, position: Sequence[Int], count: Int) -> None:
        for row in self.k.range(count):
            for element in range(0, nominal(tensor.shape[-1]), CACHE_LINE // tensor.dtype.itemsize):
                (self.k.address(tensor, [*position[:-1], position[-1] + row]) + element).prefetch()

    def _attend(
        self, tile: Microkernel, head: Sequence[Int], first: Int, used: Lanes, first_key: Int, stop: Int
    ) -> None:
        k, scores, lanes = self.k, self.scores, Lanes(tile.width)
        peak, total = (k.variable(start, scores.dtype, tile.width) for start in (-math.inf, 0))
        self._start(tile)
        for start, keys in scores.blocks(first_key, stop):
            earlier = peak.value
            self._multiply_keys(tile, head, start, keys)
            for key in k.range(keys):
                raw = self._raw_score([*head, start + key], self.weights + key * tile.width, lanes)
                score = scores.adjust([*head, first, start + key], len(head), first, used, raw)
                (self.weights + key * tile.width).store(score)
                peak.value = peak.value.at_least(score)
            reference = finite(peak.value)
            decay = exp_of_negative(earlier - reference)
            total.value *= decay
            self._add_values(
                tile, [*head, start], keys, Softening(reference, decay, total), start - first_key
            )
        share, is_zero = scores.share(total.value)
        self._update_sums(tile, lambda row, _: is_zero.select(0, row * share))

    def _update_sums(self, tile: Microkernel, change: Callable[[Val, Int], Val]) -> None:
        for index in self.k.range(0, self.scores.features * tile.width, tile.width):
            (self.sums + index).store(change((self.sums + index).load(Lanes(tile.width)), index))

    # The two products. `Int16Queries` does them another way.

    def _start(self, tile: Microkernel) -> None:
        """The queries have just been transposed."""

    def _multiply_keys(
        self, tile: Microkernel, head: Sequence[Int], start: Int, keys: Int, skip: int = 0
    ) -> None:
        k, table, steps = self.k, self.k.stack(TABLE_WIDTH), self.scores.depth // tile.elements
        for key in k.range(0, keys, tile.rows):
            rows = k.address(self.keys, [*head, start + key])
            point_at_rows(k, tile.rows, table, rows, k.size(self.keys.strides[-2]), keys - key - 1)
            multiply(k, tile, Left(table, 1, steps, skip), self.queries, self.weights + key * tile.width)

    def _raw_score(self, key: Sequence[Int], cell: Pointer, lanes: Lanes) -> Val:
        return cell.load(lanes)

    def _add_values(
        self, tile: Microkernel, start: Sequence[Int], keys: Int, soften: Softening, done: Int
    ) -> None:
        k = self.k
        for key in k.range(keys):
            (self.weights + key * tile.width).store(soften.weight(self.weights + key * tile.width))
        with k.if_(k.number(done) > 0):
            self._update_sums(tile, lambda row, _: soften.decay * row)
        following = [*start[:-1], start[-1] + keys]
        self._multiply_values(
            tile, k.address(self.values, start), keys, self.sums, done, following, following
        )

    def _multiply_values(
        self,
        tile: Microkernel,
        values: Pointer,
        steps: Int,
        sums: Pointer,
        accumulates: Int,
        next_keys: Sequence[Int],
        next_values: Sequence[Int],
    ) -> None:
        """Each tile also prefetches one cache line of each of the next block's keys or values."""
        k, features, tensors = self.k, self.scores.features, (self.keys, self.values)
        key_lines, value_lines = (-(-nominal(x.shape[-1]) * x.dtype.itemsize // CACHE_LINE) for x in tensors)
        for feature in k.range(0, features, tile.rows):
            line = k.number(feature // tile.rows)
            is_key = line < key_lines
            keys_ahead, values_ahead = k.address(self.keys, next_keys), k.address(self.values, next_values)
            start = is_key.select(keys_ahead.address, values_ahead.address - key_lines * CACHE_LINE)
            pace = is_key.select(*(k.size(x.strides[-2] * x.dtype.itemsize) for x in tensors))
            ahead = Prefetch(k.pointer(start + line.at_most(key_lines + value_lines - 1) * CACHE_LINE), pace)
            spacing, rows = k.size(self.values.strides[-2]), sums + feature * tile.width
            for part in by_height(k, tile, k.minimum(features - feature, tile.rows), features):
                multiply_transposed(
                    k, part, values + feature, spacing, steps, self.weights, rows, accumulates, ahead
                )


class Softening(NamedTuple):
    """Turns a block's scores into weights. `decay` is what the earlier sums shrink by."""

    reference: Val
    decay: Val
    total: Variable

    def weight(self, score: Pointer) -> Val:
        weight = exp_of_negative(score.load(Lanes(self.reference.lanes)) - self.reference)
        self.total.value += weight
        return weight
