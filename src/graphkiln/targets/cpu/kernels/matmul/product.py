"""The kernel that matmul and convolution share. `plan.py` chooses its blocks and slabs.

    for each block of rows, each panel, and each slab of that panel:
        for each tile of the block:
            sums[tile] += left[tile, slab] @ panel[slab]
            after the last slab: result[tile, panel] = epilogue(sums[tile])

A unit is one tile against one panel. In this order a slab is in cache for all but the first tile, and each
tile prefetches a share of the next slab.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from graphkiln.ir import Dim, DType, dims
from graphkiln.schedule.formulas import Formula, coalesced
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.targets.cpu.emit import Function, Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.formula_vectors import Output, prefetch_row
from graphkiln.targets.cpu.kernels.maps.elementwise import cycles_per_vector, is_costly
from graphkiln.targets.cpu.kernels.matmul.lone_row import multiply_lone_row
from graphkiln.targets.cpu.kernels.matmul.plan import MOST_NARROW_ROWS, plan_product
from graphkiln.targets.cpu.kernels.matmul.row_table import RowTable, TapAxis
from graphkiln.targets.cpu.kernels.matmul.tile import (
    MIN_ACCUMULATORS,
    TABLE_WIDTH,
    Accumulators,
    Left,
    Prefetch,
    add_products,
    by_height,
    multiply,
)
from graphkiln.targets.cpu.kernels.writer import THREADS, CpuRoutine, Work, Writer, is_multiple

_UNROLLED_EPILOGUE_CYCLES = 24  # a costlier epilogue, written out for each register, would be too much code
_STREAMING_DISTANCE = 4096  # bytes ahead, when each weight is used once


@dataclass
class Product(CpuRoutine):
    """Operands: left `[..., depth]`, panels `[..., everything]`, and for a padded window a row of padding and
    the first tap's coordinate on each padded axis. The leading axes are those of the result `[..., columns]`.

    Narrow weights have no window, but may add `left` as their widened microkernel reads it, and a lone row.
    """

    microkernel: Microkernel
    all_rows: Dim  # of the whole product, where this kernel may be given only a band
    window: tuple[TapAxis, ...] = ()
    lone: Microkernel | None = None  # for a single row, which a last operand holds in its form
    skips_padding: bool = False  # it is integer zeros, which add nothing
    fuses_along = -1

    def write(self, k: Writer, kernel: Kernel) -> Work:
        return _ProductWriter(k, self, kernel).write()


class _Place(NamedTuple):
    """Where a tile lies in the result."""

    group: Int
    row: Int
    height: Int
    column: Int


class _ProductWriter:
    def __init__(self, k: Writer, routine: Product, kernel: Kernel) -> None:
        left, panels, *padding = kernel.operands[: -1 if routine.lone else None]
        wide = routine.microkernel.widened
        wide_left = padding.pop() if wide and wide.converts_rows else left
        result, epilogue = with_epilogue(kernel)
        self.k, self.routine, self.converted_row = k, routine, kernel.operands[-1]
        self.tile = tile = routine.microkernel
        self.columns = result.shape[-1]
        self.depth = left.shape[-1] // (tile.words if tile.converts_rows else tile.elements)  # in steps
        self.taps = math.prod(axis.taps for axis in routine.window)

        # Axes along which the panels change make groups; the rest are rows.
        last = result.rank - 1
        groups = [axis for axis in range(last) if panels.strides[axis] != 0]
        rows = [axis for axis in range(last) if axis not in groups]
        self.groups, self.rows = (
            dims.product(result.shape[axis] for axis in axes) for axes in (groups, rows)
        )
        (left, wide_left, self.panels, *coordinates), (group_rank, _) = coalesced(
            [left, wide_left, panels, *padding[1:]], [groups, rows]
        )
        (self.result, self.epilogue), (self.result_group_rank, _, _) = coalesced(
            [result, epilogue], [groups, rows, [last]]
        )

        self.plan = plan = plan_product(k.machine, tile, self.rows, self.columns, self.depth, self.taps)
        table, blank = k.scratch(self.taps * TABLE_WIDTH, DType.INT64), padding[0] if padding else None
        self.table = RowTable(
            k, table, tile.rows, left, group_rank, routine.window, coordinates, blank, routine.skips_padding
        )
        open_tiles = plan.block_tiles if plan.has_slabs else 1  # whose sums wait for the next slab
        self.sums = k.scratch(open_tiles * tile.rows * tile.width, tile.dtype)
        self.wide_table = replace(self.table, left=wide_left)
        wide_rows = plan.wide and plan.slab * tile.elements // plan.wide.elements * plan.wide.panel_rows
        self.wide_slab = k.scratch((wide_rows or 0) * tile.width, tile.dtype)

    def write(self) -> Work:
        plan, tile = self.plan, self.tile
        for is_streamed in self.k.either(self._is_streamed()):
            if is_streamed:
                self._write_lone_row()
            else:
                self._write_blocks()
        depth = self.taps * self.depth
        tile_cycles = depth * tile.words * tile.vectors * dims.clamp(self.rows, 2, tile.rows)
        epilogue_cycles = dims.minimum(self.rows, tile.rows) * tile.vectors * cycles_per_vector(self.epilogue)
        operations = 2 * self.groups * self.rows * depth * tile.elements * self.columns
        return Work(self.groups * plan.tiles * plan.panels, tile_cycles + epilogue_cycles, operations)

    def _is_streamed(self) -> Val | bool:
        """Whether the whole product is one row against weights that are not in cache."""
        if self.routine.lone:
            return self.k.start_of(self.converted_row)[0].ne(0)
        is_simple = self.groups == 1 and not self.routine.window and self.plan.prefetches
        return is_simple and self.k.holds(dims.equal(self.routine.all_rows, 1))

    def _write_lone_row(self) -> None:
        k, lone, tile = self.k, self.routine.lone, self.tile
        row = k.start_of(self.converted_row) + 1 if lone else k.start_of(self.table.left)
        weights, steps = k.start_of(self.panels), k.opaque(self.depth)
        for panel, sums in multiply_lone_row(k, lone or tile, row, weights, steps):
            self._write_results(_Place(0, 0, 1, panel * tile.width), sums)

    def _write_blocks(self) -> None:
        k, plan = self.k, self.plan
        tiles, panel_count = k.opaque(plan.tiles), k.opaque(plan.panels)
        block_tiles = k.opaque(dims.ceil_div(plan.tiles, plan.blocks(THREADS)))
        unit = k.variable(k.first)
        with k.while_(lambda: unit.value < k.last):
            group, rest = k.unravel(unit.value, [self.groups, plan.tiles * plan.panels])
            block_start = rest // (block_tiles * panel_count) * block_tiles
            in_block = (tiles - block_start).at_most(block_tiles)
            rest -= block_start * panel_count
            panel, begin = rest // in_block, rest % in_block
            end = (begin + k.last - unit.value).at_most(in_block)
            unit.value += end - begin
            self._write_run(group, panel, block_start, begin, end, in_block)

    def _write_run(
        self, group: Int, panel: Val, block_start: Val, begin: Val, end: Val, in_block: Val
    ) -> None:
        """Some consecutive tiles of one block, against one panel."""
        k, plan, tile, table = self.k, self.plan, self.tile, self.table
        depth, extent = k.opaque(self.depth), k.opaque(plan.extent)
        group_position = k.unravel(group, table.left.shape[: table.group_rank])
        pitch = tile.width * tile.panel_rows
        weights = k.address(self.panels, group_position) + panel * depth * (self.taps * pitch)
        per_extent = depth * pitch if self.taps > 1 else pitch
        slab = k.opaque(plan.slab) if plan.has_slabs else extent
        for start in k.range(0, extent.at_least(1), slab) if plan.has_slabs else [0]:
            count = (extent - start).at_most(slab)
            if self.taps > 1:
                left = Left(table.start + start * TABLE_WIDTH, count, depth)
            else:
                left = Left(table.start, 1, count, start * tile.words)
            part = weights + start * per_extent
            widens = k.holds(dims.less(MOST_NARROW_ROWS, self.routine.all_rows)) if plan.wide else False
            for _ in filter(None, k.either(widens)):
                k.call(k.unit.shared(_widen, tile), part, self.wide_slab, count)
            for index in k.range(begin, end):
                first_row, height = self._rows_of(block_start + index)
                place = _Place(group, first_row, height, panel * tile.width)
                used, used_part = left, part
                if inside := table.fill(group_position, first_row, height):
                    first, stop = (tap.at_least(start).at_most(start + count) for tap in inside)
                    used = Left(table.start + first * TABLE_WIDTH, stop - first, depth)
                    used_part = weights + first * per_extent
                for is_direct in k.either(height.eq(tile.rows) if self._ends_in_registers() else False):
                    if is_direct:
                        self._write_shallow_tile(place, weights)
                        continue
                    sums = self.sums + (index * (tile.rows * tile.width) if plan.has_slabs else 0)
                    is_last = start + count >= extent if plan.has_slabs else k.number(True, DType.BOOL)
                    with k.if_(is_last):
                        self._prefetch_results(place)
                    ahead = self._prefetch(part, count * per_extent, index, in_block)
                    for is_wide in k.either(widens):
                        if not is_wide:
                            self._multiply(height, used, used_part, sums, start, ahead)
                            continue
                        if self.wide_table.left != table.left:
                            self.wide_table.fill(group_position, first_row, height)
                        self._multiply_widened(height, start, count, sums, ahead)
                    with k.if_(is_last):
                        self._write_results(place, sums)

    def _rows_of(self, number: Val) -> tuple[Val, Val]:
        """A tile's first row, and how many it has."""
        k, size = self.k, self.tile.rows
        first, stop = number * size, ((number + 1) * size).at_most(k.opaque(self.rows))
        if self.plan.lent_rows != 0:
            border, lent = k.opaque((self.plan.tiles - 1) * size), k.opaque(self.plan.lent_rows)
            first, stop = (x.eq(border).select(x - lent, x) for x in (first, stop))
        return first, stop - first

    def _multiply(
        self, height: Val, left: Left, slab: Pointer, sums: Pointer, first_step: Int, ahead: Prefetch | None
    ) -> None:
        """Only a lone row may round differently, so that no result depends on the tile that it falls in."""
        k = self.k
        tallest = replace(self.tile, rows=MOST_NARROW_ROWS) if self.plan.wide else self.tile
        for tile in by_height(k, tallest, height, self.rows, self.plan.lent_rows):
            # Prefetching every line, or in bursts, gets in the way of the hardware's own.
            is_in_the_way = tile.rows == 1 and tile.panel_dtype.itemsize < 4
            prefetch = None if is_in_the_way else ahead
            for is_lone in k.either(tile.rows == 1 and self._has_lone_row()):
                multiply(k, replace(tile, splits_sums=is_lone), left, slab, sums, first_step, prefetch)

    def _has_lone_row(self) -> Val | bool:
        """Whether the whole product has one row, and a tile that is quicker for it."""
        sums_would_wait = self.tile.vectors < MIN_ACCUMULATORS and self.tile.panel_rows == 1
        return sums_would_wait and self.k.holds(dims.equal(self.routine.all_rows, 1))

    def _multiply_widened(
        self, height: Val, start: Int, steps: Val, sums: Pointer, ahead: Prefetch | None
    ) -> None:
        narrow, wide = self.tile, self.plan.wide
        assert wide
        first, count = (x * narrow.elements // wide.elements for x in (start, steps))
        if ahead:
            rows_read = narrow.panel_rows * wide.elements, narrow.elements * wide.panel_rows
            ahead = ahead._replace(step=ahead.step * rows_read[0] // rows_read[1])
        for tile in by_height(self.k, wide, height, self.rows, self.plan.lent_rows):
            left = Left(self.table.start, 1, count, first * wide.words)
            multiply(self.k, tile, left, self.wide_slab, sums, start, ahead)

    def _prefetch(self, slab: Pointer, elements: Val, tile: Int, tiles: Val) -> Prefetch | None:
        """Each tile of a block fetches its share of the next slab. A lone tile runs ahead in its own."""
        if not self.plan.prefetches:
            return None
        pace = self.tile.width * self.tile.panel_dtype.itemsize // tiles
        share = (slab + elements).address + tile * pace * (elements // self.tile.width)
        return Prefetch(self.k.pointer(tiles.eq(1).select(slab.address + _STREAMING_DISTANCE, share)), pace)

    def _ends_in_registers(self) -> bool:
        """With few registers to spare, a long function would be done one vector after another."""
        return (
            self.plan.is_shallow
            and self.result.rank - self.result_group_rank == 2
            and is_multiple(self.columns, self.tile.width)
            and cycles_per_vector(self.epilogue) < _UNROLLED_EPILOGUE_CYCLES
            and not (self.k.machine.registers <= 16 and any(map(is_costly, self.epilogue.parts)))
        )

    def _write_shallow_tile(self, place: _Place, weights: Pointer) -> None:
        """A tile of this kernel's own, whose epilogue takes the sums from registers."""
        k, tile, depth = self.k, self.tile, self.k.size(self.depth)
        self._prefetch_results(place._replace(height=k.number(tile.rows)))
        totals = Accumulators(k, self.tile)
        for tap in k.range(self.taps):
            rows = [self.table.start.pointer(tap * TABLE_WIDTH + n, tile.dtype) for n in range(tile.rows)]
            add_products([totals], [rows], [weights + tap * depth * (tile.width * tile.panel_rows)], depth)
        outer = k.unravel(place.group, self.result.shape[: self.result_group_rank])
        for row in range(tile.rows):
            position = [*outer, place.row + row, 0]
            output = Output(k, self.result, self.epilogue, position, self.result.rank - 1)
            for vector, total in enumerate(totals.row(row)):
                output.put(place.column + vector * tile.lanes, Lanes(tile.lanes), total)

    def _result_rows(self, place: _Place) -> Iterator[tuple[Int, list[Int]]]:
        k, shape, split = self.k, self.result.shape, self.result_group_rank
        for row in k.range(place.height):
            outer = k.unravel(place.group, shape[:split])
            yield row, [*outer, *k.unravel(place.row + row, shape[split:-1]), 0]

    def _prefetch_results(self, place: _Place) -> None:
        """What the epilogue reads and writes then arrives during the arithmetic."""
        k, elements = self.k, dims.product(self.result.shape)
        with k.if_(k.opaque(elements) > k.machine.l2_bytes // 2 // self.tile.dtype.itemsize):
            for _, position in self._result_rows(place):
                prefetch_row(k, self.result, self.epilogue, position, place.column, self.tile.width)

    def _write_results(self, place: _Place, sums: Pointer) -> None:
        k, tile = self.k, self.tile
        whole_panels = is_multiple(self.columns, tile.width)
        count = tile.width if whole_panels else (k.opaque(self.columns) - place.column).at_most(tile.width)
        for row, position in self._result_rows(place):
            output = Output(k, self.result, self.epilogue, position, len(position) - 1)
            # One wide vector interleaves its parts' long chains of dependent instructions.
            step = tile.width if whole_panels else tile.lanes
            for column, lanes in k.sweep(0, count, step, whole=is_multiple(self.columns, step)):
                output.put(place.column + column, lanes, (sums + row * tile.width + column).load(Lanes(step)))


def _widen(f: Function, tile: Microkernel) -> None:
    tile.widen(f)


def against(panels: Formula, leading: Sequence[Dim]) -> Formula:
    """Panels `[..., panels, depth, width]` as a `Product` takes them. Their leading axes broadcast."""
    size = dims.product(panels.shape[-3:])
    return panels.viewed((*panels.shape[:-3], size)).broadcast((*leading, size))
