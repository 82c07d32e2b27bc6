"""The kernel that matmul and convolution share: register tiles over rows, panels and blocks of depth.

A unit is one tile of rows against one panel. Units go through a block of rows for one panel, then for the
next, so that the panel is in cache for all but the first tile, and that one was prefetched.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir import Dim, DType, dims
from graphkiln.schedule.formulas import Formula, coalesced
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.kernels.formula_vectors import Output, prefetch_row
from graphkiln.targets.cpu.kernels.maps.elementwise import cycles_per_vector
from graphkiln.targets.cpu.kernels.matmul.block_dot import BlockDot, widen
from graphkiln.targets.cpu.kernels.matmul.dot import PLAIN_DOT, Dot
from graphkiln.targets.cpu.kernels.matmul.row_table import RowTable, TapAxis
from graphkiln.targets.cpu.kernels.matmul.tile import (
    MIN_ACCUMULATORS,
    TABLE_WIDTH,
    TILE_ROWS,
    Accumulators,
    Left,
    Prefetch,
    Tile,
    heights,
    multiply,
)
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer, is_multiple

_TILES_IN_LARGE_BLOCK = 48
_TILES_IN_SMALL_BLOCK = 4
_SHALLOW_DEPTH = 128
_UNROLLED_EPILOGUE_CYCLES = 24
_STREAMING_DISTANCE = 4096  # bytes ahead, when each weight is used once
_MOST_NARROW_ROWS = 4  # with more, weights that are scaled by block are widened once, into a slab


@dataclass
class Product(CpuRoutine):
    """Operands: left `[..., depth]`, panels `[..., everything]`, and for a padded window a row of padding and
    the first tap's coordinate on each padded axis. The leading axes are those of the result `[..., columns]`.
    """

    vectors: int
    all_rows: Dim  # of the whole product, where this kernel may be given only a band
    window: tuple[TapAxis, ...] = ()
    dot: Dot = PLAIN_DOT
    lone_dot: Dot | None = None  # for a single row, which a last operand holds in the form that this needs
    skips_padding: bool = False  # it is integer zeros, which add nothing
    fuses_along = -1

    def write(self, k: Writer, kernel: Kernel) -> Work:
        return _ProductWriter(k, self, kernel).write()


class _Place(NamedTuple):
    """Where a tile lies in the result."""

    group: Int
    row: Int
    height: Val
    column: Val


class _ProductWriter:
    def __init__(self, k: Writer, routine: Product, kernel: Kernel) -> None:
        left, panels, *padding = kernel.operands[: -1 if routine.lone_dot else None]
        self.lone_dot, self.converted_row = routine.lone_dot, kernel.operands[-1]
        result, epilogue = with_epilogue(kernel)
        self.k, self.window, self.vectors = k, routine.window, routine.vectors
        self.dot, self.columns, self.panel_dtype = routine.dot, result.shape[-1], panels.dtype
        self.dtype = self.dot.sum_type(left.dtype)
        self.depth = left.shape[-1] // self.dot.elements  # in steps
        self.taps = math.prod(axis.taps for axis in self.window)
        self.lanes = k.machine.lanes(self.dtype)
        self.width = self.vectors * self.lanes
        self.pitch = self.width * self.dot.rows  # of a panel, for each step
        self.all_rows = routine.all_rows

        # Axes along which the panels change make groups; the rest are rows.
        last = result.rank - 1
        groups = [axis for axis in range(last) if panels.strides[axis] != 0]
        rows = [axis for axis in range(last) if axis not in groups]
        self.groups, self.rows = (
            dims.product(result.shape[axis] for axis in axes) for axes in (groups, rows)
        )
        (self.left, self.panels, *coordinates), (self.left_group_rank, _) = coalesced(
            [left, panels, *padding[1:]], [groups, rows]
        )
        (self.result, self.epilogue), (self.result_group_rank, _, _) = coalesced(
            [result, epilogue], [groups, rows, [last]]
        )

        self.tiles = dims.ceil_div(self.rows, TILE_ROWS)
        self.panel_count = dims.ceil_div(self.columns, self.width)
        row_bytes = self.pitch * self.panel_dtype.itemsize
        weight_bytes = self.taps * self.depth * row_bytes * self.panel_count
        self.weights_stay_cached = dims.known_le(weight_bytes, k.machine.l2_bytes // 4)
        self.may_widen = isinstance(self.dot, BlockDot) and not dims.known_le(self.rows, _MOST_NARROW_ROWS)
        shares_little = self.weights_stay_cached and not self.may_widen
        self.most_tiles = _TILES_IN_SMALL_BLOCK if shares_little else _TILES_IN_LARGE_BLOCK
        wide_pitch = self.dot.words * self.width if self.may_widen else 0
        self.extent: Dim = self.taps if self.taps > 1 else self.depth
        self.slab = self._slab_length(max(row_bytes, wide_pitch * self.dtype.itemsize))
        self.has_slabs = not dims.known_le(self.extent, self.slab)

        table, blank = k.scratch(self.taps * TABLE_WIDTH, DType.INT64), padding[0] if padding else None
        self.table = RowTable(
            k, table, self.left, self.left_group_rank, self.window, coordinates, blank, routine.skips_padding
        )
        self.sums = k.scratch((self.most_tiles if self.has_slabs else 1) * TILE_ROWS * self.width, self.dtype)
        self.wide_slab = k.scratch(self.slab * wide_pitch, self.dtype)

    def _slab_length(self, step_bytes: int) -> int:
        """A slab is the part of a panel that is worked on at once: some taps, or some of the only tap."""
        steps = self.k.machine.l2_bytes // 4 // step_bytes
        most = max(1, steps // max(nominal(self.depth), 1) if self.taps > 1 else steps)
        if not isinstance(self.extent, int) or self.extent <= most:
            return most
        return math.ceil(self.extent / math.ceil(self.extent / most))

    def write(self) -> Work:
        k = self.k
        tiles, panel_count = k.opaque(self.tiles), k.opaque(self.panel_count)
        block_tiles = k.opaque(dims.ceil_div(self.tiles, dims.ceil_div(self.tiles, self.most_tiles)))
        unit = k.variable(k.first)
        with k.while_(lambda: unit.value < k.last):
            group, rest = k.unravel(unit.value, [self.groups, self.tiles * self.panel_count])
            block_start = rest // (block_tiles * panel_count) * block_tiles
            in_block = (tiles - block_start).at_most(block_tiles)
            rest -= block_start * panel_count
            panel, begin = rest // in_block, rest % in_block
            end = (begin + k.last - unit.value).at_most(in_block)
            unit.value += end - begin
            self._write_run(group, panel, block_start, begin, end, in_block)
        depth = self.taps * self.depth
        tile_cycles = depth * self.dot.words * self.vectors * dims.clamp(self.rows, 2, TILE_ROWS)
        epilogue_cycles = dims.minimum(self.rows, TILE_ROWS) * self.vectors * cycles_per_vector(self.epilogue)
        operations = 2 * self.groups * self.rows * depth * self.dot.elements * self.columns
        return Work(self.groups * self.tiles * self.panel_count, tile_cycles + epilogue_cycles, operations)

    def _write_run(
        self, group: Int, panel: Val, block_start: Val, begin: Val, end: Val, in_block: Val
    ) -> None:
        """Some consecutive tiles of one block, against one panel."""
        k = self.k
        depth, extent, rows = k.opaque(self.depth), k.opaque(self.extent), k.opaque(self.rows)
        group_position = k.unravel(group, self.left.shape[: self.left_group_rank])
        weights = k.address(self.panels, group_position) + panel * depth * (self.taps * self.pitch)
        per_extent = depth * self.pitch if self.taps > 1 else self.pitch
        slab = k.opaque(self.slab) if self.has_slabs else extent
        for start in k.range(0, extent.at_least(1), slab) if self.has_slabs else [0]:
            count = (extent - start).at_most(slab)
            if self.taps > 1:
                left = Left(self.table.start + start * TABLE_WIDTH, count, depth)
            else:
                left = Left(self.table.start, 1, count, start * self.dot.words)
            part = weights + start * per_extent
            widens = rows > _MOST_NARROW_ROWS if self.may_widen else False
            for _ in filter(None, k.either(widens)):
                k.call(k.unit.shared(widen, self.dot, self.vectors), part, self.wide_slab, count)
            for tile in k.range(begin, end):
                first_row = (block_start + tile) * TILE_ROWS
                height = (rows - first_row).at_most(TILE_ROWS)
                place = _Place(group, first_row, height, panel * self.width)
                used, used_part = left, part
                if inside := self.table.fill(group_position, first_row, height):
                    first, stop = (tap.at_least(start).at_most(start + count) for tap in inside)
                    used = Left(self.table.start + first * TABLE_WIDTH, stop - first, depth)
                    used_part = weights + first * per_extent
                for is_direct in k.either(height.eq(TILE_ROWS) if self._is_shallow() else False):
                    if is_direct:
                        self._write_shallow_tile(place, weights)
                        continue
                    sums = self.sums + (tile * (TILE_ROWS * self.width) if self.has_slabs else 0)
                    is_last = start + count >= extent if self.has_slabs else k.number(True, DType.BOOL)
                    with k.if_(is_last):
                        self._prefetch_results(place)
                    ahead = self._prefetch(part, count * per_extent, tile, in_block)
                    for is_wide in k.either(widens):
                        write = self._multiply_widened if is_wide else self._multiply
                        write(height, used, used_part, sums, start, ahead)
                    with k.if_(is_last):
                        self._write_results(place, sums)

    def _multiply(
        self, height: Val, left: Left, slab: Pointer, sums: Pointer, first_step: Int, ahead: Prefetch | None
    ) -> None:
        """Only a lone row may round differently, so that no result depends on the tile that it falls in."""
        k = self.k
        possible = [n for n in heights(self.rows) if n <= _MOST_NARROW_ROWS or not self.may_widen]
        for rows in k.switch(height, possible) if possible else ():
            tile = Tile(rows, self.vectors, self.dtype, self.panel_dtype, dot=self.dot)
            # Prefetching every line, or in bursts, gets in the way of the hardware's own.
            is_in_the_way = self.dot.rows > 1 or (rows == 1 and self.panel_dtype.itemsize < 4)
            prefetch = None if is_in_the_way else ahead
            for is_lone in k.either(rows == 1 and self._has_lone_row()):
                if is_lone and self.lone_dot:
                    self.table.start[0] = (k.start_of(self.converted_row) + 1).address
                    converted = left._replace(skip=first_step * self.lone_dot.words)
                    multiply(k, tile._replace(dot=self.lone_dot), converted, slab, sums, first_step)
                else:
                    multiply(k, tile._replace(splits_sums=is_lone), left, slab, sums, first_step, prefetch)

    def _has_lone_row(self) -> Val | bool:
        """Whether the whole product has one row, and a tile that is quicker for it."""
        if self.lone_dot:
            return self.k.start_of(self.converted_row)[0].ne(0)
        sums_would_wait = self.vectors < MIN_ACCUMULATORS and self.dot.rows == 1
        return sums_would_wait and self.k.holds(dims.equal(self.all_rows, 1))

    def _multiply_widened(
        self, height: Val, left: Left, _: Pointer, sums: Pointer, first_step: Int, ahead: Prefetch | None
    ) -> None:
        left = left._replace(depth=left.depth * self.dot.words)
        ahead = ahead and ahead._replace(step=ahead.step * self.dot.rows // self.dot.words)
        for rows in self.k.switch(height, heights(self.rows)):
            tile = Tile(rows, self.vectors, self.dtype, self.dtype)
            multiply(self.k, tile, left, self.wide_slab, sums, first_step, ahead)

    def _prefetch(self, slab: Pointer, elements: Val, tile: Int, tiles: Val) -> Prefetch | None:
        """Each tile of a block fetches its share of the next slab. A lone tile runs ahead in its own."""
        if self.weights_stay_cached:
            return None
        pace = self.width * self.panel_dtype.itemsize // tiles
        share = (slab + elements).address + tile * pace * (elements // self.width)
        return Prefetch(self.k.pointer(tiles.eq(1).select(slab.address + _STREAMING_DISTANCE, share)), pace)

    def _is_shallow(self) -> bool:
        """Whether passing the sums through memory would be a large share of a tile's work."""
        return (
            dims.known_le(self.taps * self.depth * self.dot.words, _SHALLOW_DEPTH)
            and not dims.known_le(self.rows, TILE_ROWS - 1)
            and self.weights_stay_cached
            and not self.may_widen
            and self.result.rank - self.result_group_rank == 2
            and is_multiple(self.columns, self.width)
            and cycles_per_vector(self.epilogue) < _UNROLLED_EPILOGUE_CYCLES
        )

    def _write_shallow_tile(self, place: _Place, weights: Pointer) -> None:
        """A tile of this kernel's own, whose epilogue takes the sums from registers."""
        k, depth = self.k, self.k.size(self.depth)
        self._prefetch_results(place._replace(height=k.number(TILE_ROWS)))
        totals = Accumulators(k, Tile(TILE_ROWS, self.vectors, self.dtype, self.panel_dtype, dot=self.dot))
        for tap in k.range(self.taps):
            rows = [self.table.start.pointer(tap * TABLE_WIDTH + n, self.dtype) for n in range(TILE_ROWS)]
            totals.add_product(rows, weights + tap * depth * self.pitch, depth)
        outer = k.unravel(place.group, self.result.shape[: self.result_group_rank])
        for row in range(TILE_ROWS):
            position = [*outer, place.row + row, 0]
            output = Output(k, self.result, self.epilogue, position, self.result.rank - 1)
            for vector, total in enumerate(totals.row(row)):
                output.put(place.column + vector * self.lanes, Lanes(self.lanes), total)

    def _result_rows(self, place: _Place) -> Iterator[tuple[Int, list[Int]]]:
        k, shape, split = self.k, self.result.shape, self.result_group_rank
        for row in k.range(place.height):
            yield (
                row,
                [*k.unravel(place.group, shape[:split]), *k.unravel(place.row + row, shape[split:-1]), 0],
            )

    def _prefetch_results(self, place: _Place) -> None:
        """What the epilogue reads and writes then arrives during the arithmetic."""
        k, elements = self.k, dims.product(self.result.shape)
        with k.if_(k.opaque(elements) > k.machine.l2_bytes // 2 // self.dtype.itemsize):
            for _, position in self._result_rows(place):
                prefetch_row(k, self.result, self.epilogue, position, place.column, self.width)

    def _write_results(self, place: _Place, sums: Pointer) -> None:
        k = self.k
        whole_panels = is_multiple(self.columns, self.width)
        count = self.width if whole_panels else (k.opaque(self.columns) - place.column).at_most(self.width)
        for row, position in self._result_rows(place):
            output = Output(k, self.result, self.epilogue, position, len(position) - 1)
            # One wide vector interleaves its parts' long chains of dependent instructions.
            step = self.width if whole_panels else self.lanes
            for column, lanes in k.sweep(0, count, step, whole=is_multiple(self.columns, step)):
                output.put(place.column + column, lanes, (sums + row * self.width + column).load(Lanes(step)))


def against(panels: Formula, leading: Sequence[Dim]) -> Formula:
    """Panels `[..., panels, depth, width]` as a `Product` takes them. Their leading axes broadcast."""
    return panels.viewed((*panels.shape[:-3], dims.product(panels.shape[-3:]))).broadcast(
        (*leading, dims.product(panels.shape[-3:]))
    )
