"""The loops around a microkernel, which matmul, convolution, attention and recurrence all multiply with.

    for each tap, and each step in depth:
        sums[rows, width] += left[rows, tap, step] * panel[tap, step, width]

The left operand is read in place, through a table with a pointer for each row and tap. The right one is a
panel: `[taps * depth, width]`, contiguous.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from graphkiln.ir import Dim, DType
from graphkiln.targets.cpu.emit import Function, Int, Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.emit.conversions import memory_type
from graphkiln.targets.cpu.isa.machine import CACHE_LINE
from graphkiln.targets.cpu.isa.microkernel import Microkernel

TABLE_WIDTH = 8  # words for each tap, so that a vector can fill them
MIN_ACCUMULATORS = 4  # fewer would wait on each other
_PEAK_CHAINS = 12  # more sums than any core's multipliers have under way
_AVX2_UNROLLING = 4  # its tile is so quick that the loop's own instructions would crowd out the arithmetic


class Left(NamedTuple):
    """Each tap of a row is `depth` elements, which start `skip` past its pointer in the table."""

    table: Pointer
    taps: Int
    depth: Int
    skip: Int = 0


class Prefetch(NamedTuple):
    """Memory to fetch on the side, advancing this many bytes for each row of the panel."""

    start: Pointer
    step: Int


def multiply(
    f: Function,
    tile: Microkernel,
    left: Left,
    panel: Pointer,
    sums: Pointer,
    accumulates: Int = 0,
    prefetch: Prefetch | None = None,
) -> None:
    """`sums[rows, vectors * lanes]` becomes the product, or has it added if `accumulates` is not 0."""
    function = f.unit.shared(_tile, tile, prefetch is not None)
    f.call(function, panel, sums, accumulates, *left, *(prefetch or ()))


def multiply_transposed(
    f: Function,
    tile: Microkernel,
    left: Pointer,
    pitch: Int,
    depth: Int,
    panel: Pointer,
    sums: Pointer,
    accumulates: Int,
    prefetch: Prefetch,
) -> None:
    """For a left operand whose rows are adjacent in memory. It prefetches one line for each step in depth."""
    f.call(f.unit.shared(_transposed_tile, tile), panel, sums, accumulates, left, pitch, depth, *prefetch)


def point_at_rows(
    f: Function, rows: int, table: Pointer, first: Pointer, stride: Int, last_row: Int | None = None
) -> None:
    """Fill one tap of a table with evenly spaced rows. Those past `last_row` repeat it."""
    for row in range(rows):
        table[row] = (first + (row if last_row is None else f.minimum(row, last_row)) * stride).address


def by_height(
    f: Function, tile: Microkernel, height: Int, rows: Dim | None = None, lent: Dim = 0
) -> Iterator[Microkernel]:
    """Branches to the microkernel with `height` rows.

    Knowing the `rows` of all tiles, and how many are `lent` to the last, leaves fewer cases.
    """
    cases = [tile.rows, *range(1, tile.rows)]  # the commonest first
    if isinstance(rows, int) and isinstance(lent, int):
        whole = min(rows, tile.rows)
        cases = [n for n in dict.fromkeys([whole, whole - lent, rows % tile.rows + lent]) if n] or [1]
    for case in f.switch(height, cases):
        yield replace(tile, rows=case)


class Accumulators:
    """A tile's sums, in registers."""

    def __init__(
        self, f: Function, tile: Microkernel, prefetch: Prefetch | None = None, lines_per_fetch: int = 2
    ) -> None:
        """Tiles share the work of prefetching, so by default each asks for at most every other line."""
        self._fetched_bytes = lines_per_fetch * CACHE_LINE
        self._f, self.tile, self._lanes = f, tile, Lanes(tile.lanes)
        chains = -(-MIN_ACCUMULATORS // (tile.rows * tile.vectors)) if tile.splits_sums else 1

        def new_row() -> list[Variable]:
            return [f.variable(0, tile.dtype, self._lanes.width) for _ in range(tile.vectors)]

        self.chains = [[new_row() for _ in range(tile.rows)] for _ in range(chains)]
        self._prefetch = prefetch and (f.variable(prefetch.start.address), prefetch.step)

    def load(self, sums: Pointer) -> None:
        for index, total in enumerate(total for row in self.chains[0] for total in row):
            total.value = (sums + index * self._lanes.width).load(self._lanes)

    def store(self, sums: Pointer) -> None:
        for index, total in enumerate(total for row in range(self.tile.rows) for total in self.row(row)):
            (sums + index * self._lanes.width).store(total)

    def row(self, row: int) -> list[Val]:
        columns = zip(*(chain[row] for chain in self.chains), strict=True)
        return [reduce(Val.__add__, (part.value for part in parts)) for parts in columns]

    def add_step(self, elements: Sequence[Pointer], weights: Pointer, chain: int = 0) -> None:
        self.tile.step(elements, weights, self.chains[chain % len(self.chains)], self.fetch_ahead)

    def fetch_ahead(self, rows: int) -> None:
        if self._prefetch:
            ahead, pace = self._prefetch
            count = max(1, rows * self.tile.width * self.tile.panel_dtype.itemsize // self._fetched_bytes)
            for _ in range(count):
                self._f.pointer(ahead.value).prefetch()
                ahead.value += pace * rows // count


def add_products(
    totals: Sequence[Accumulators], lefts: Sequence[Sequence[Pointer]], panels: Sequence[Pointer], depth: Int
) -> None:
    """Some rows times a panel for each of `totals`, in step with each other."""
    f, tile = panels[0].f, totals[0].tile
    is_whole = tile.rows == Microkernel.rows or tile.rows * tile.vectors == 2 * Microkernel.rows
    is_quick = f.machine.vector_bytes == 32 and type(tile) is Microkernel and is_whole
    unrolled = _AVX2_UNROLLING if is_quick else len(totals[0].chains)
    pitch, bulk = tile.width * tile.panel_rows, depth - depth % unrolled
    for total in totals:
        tile.rearrange(total.chains[0])
    for index in f.range(0, bulk, unrolled):
        for total, rows, panel in zip(totals, lefts, panels, strict=True):
            if tile.panel_rows == 1:
                total.fetch_ahead(unrolled)
            moved, weights = [row + index * tile.words for row in rows], panel + index * pitch
            for part in range(unrolled):
                total.add_step([row + part * tile.words for row in moved], weights + part * pitch, part)
    for index in f.range(bulk, depth) if unrolled > 1 else ():
        for total, rows, panel in zip(totals, lefts, panels, strict=True):
            total.add_step([row + index * tile.words for row in rows], panel + index * pitch)
    for total in totals:
        tile.rearrange(total.chains[0])


def _tile(f: Function, tile: Microkernel, prefetches: bool) -> None:
    panel, sums = f.pointer_parameter(memory_type(tile.panel_dtype)), f.pointer_parameter(tile.dtype)
    accumulates, table = f.integer_parameter(), f.pointer_parameter()
    taps, depth, skip = (f.integer_parameter() for _ in range(3))
    totals = Accumulators(
        f, tile, Prefetch(f.pointer_parameter(), f.integer_parameter()) if prefetches else None
    )
    with f.if_(accumulates.ne(0)):
        totals.load(sums)
    for tap in f.range(taps):
        rows = [table.pointer(tap * TABLE_WIDTH + row, tile.dtype) + skip for row in range(tile.rows)]
        add_products([totals], [rows], [panel + tap * depth * (tile.width * tile.panel_rows)], depth)
    totals.store(sums)


def _transposed_tile(f: Function, tile: Microkernel) -> None:
    panel = f.pointer_parameter(tile.dtype)
    sums = f.pointer_parameter(tile.dtype)
    accumulates = f.integer_parameter()
    left, pitch, depth = f.pointer_parameter(tile.dtype), f.integer_parameter(), f.integer_parameter()
    ahead, pace = f.pointer_parameter(DType.UINT8), f.integer_parameter()
    totals = Accumulators(f, tile)
    with f.if_(accumulates.ne(0)):
        totals.load(sums)
    unrolled = 2 if f.machine.vector_bytes == 32 else 1
    bulk = depth - depth % unrolled
    loops: list[tuple[Int, Int, int]] = [(0, bulk, unrolled), (bulk, depth, 1)]
    for start, stop, count in loops[:unrolled]:
        for first in f.range(start, stop, count):
            for index in (first + part for part in range(count)):
                (ahead + index * pace).prefetch()
                column = left + index * pitch
                totals.add_step([column + row for row in range(tile.rows)], panel + index * tile.width)
    totals.store(sums)


def multiply_at_peak(f: Function) -> None:
    """Multiply-adds that touch no memory, to measure the core by. It returns the operations done."""
    trips, lanes = f.integer_parameter(), f.machine.lanes()
    factor = (1 / trips.to(DType.FLOAT32)).spread(lanes)
    totals = [f.variable(chain, DType.FLOAT32, lanes) for chain in range(_PEAK_CHAINS)]
    for _ in f.range(trips):
        for total in totals:
            total.value = factor.fma(factor, total.value)
    for total in totals:
        f.emit(f"store volatile {total.value.typed}, {f.stack(lanes, DType.FLOAT32).typed}")
    f.return_(trips * (2 * lanes * len(totals)))
