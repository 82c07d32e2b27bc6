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
from graphkiln.targets.cpu.code import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.kernels.dot import PLAIN_DOT, Dot
from graphkiln.targets.cpu.kernels.elementwise import cycles_per_vector
from graphkiln.targets.cpu.kernels.tile import (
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
from graphkiln.targets.cpu.line import Output, prefetch_row
from graphkiln.targets.cpu.writer import CpuRoutine, Work, Writer, is_multiple

_TILES_IN_LARGE_BLOCK = 48
_TILES_IN_SMALL_BLOCK = 4
_SHALLOW_DEPTH = 128
_UNROLLED_EPILOGUE_CYCLES = 24
_STREAMING_DISTANCE = 4096  # bytes ahead, when each weight is used once


class TapAxis(NamedTuple):
    """One axis of a convolution's window."""

    taps: int
    stride: Dim  # in elements of the input, from one tap to the next
    dilation: int
    limit: Dim | None  # the input's size, or None if no tap can fall outside it


@dataclass
class Product(CpuRoutine):
    """Operands: left `[..., depth]`, panels `[..., everything]`, and for a padded window a row of padding and
    the first tap's coordinate on each padded axis. The leading axes are those of the result `[..., columns]`.
    """

    vectors: int
    all_rows: Dim  # of the whole product, where this kernel may be given only a band
    window: tuple[TapAxis, ...] = ()
    dot: Dot = PLAIN_DOT
    fuses_along = -1

    def write(self, k: Writer, kernel: Kernel) -> Work:
        return _ProductWriter(k, self, kernel).write()


class _ProductWriter:
    def __init__(self, k: Writer, routine: Product, kernel: Kernel) -> None:
        left, panels, *padding = kernel.operands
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
        self.zeros = padding[0] if padding else None

        # Axes along which the panels change make groups; the rest are rows.
        last = result.rank - 1
        groups = [axis for axis in range(last) if panels.strides[axis] != 0]
        rows = [axis for axis in range(last) if axis not in groups]
        self.groups, self.rows = (
            dims.product(result.shape[axis] for axis in axes) for axes in (groups, rows)
        )
        (self.left, self.panels, *self.coordinates), (self.left_group_rank, _) = coalesced(
            [left, panels, *padding[1:]], [groups, rows]
        )
        (self.result, self.epilogue), (self.result_group_rank, _, _) = coalesced(
            [result, epilogue], [groups, rows, [last]]
        )

        self.tiles, self.panel_count = (
            dims.ceil_div(self.rows, TILE_ROWS),
            dims.ceil_div(self.columns, self.width),
        )
        row_bytes = self.pitch * self.panel_dtype.itemsize
        weight_bytes = self.taps * self.depth * row_bytes * self.panel_count
        self.weights_stay_cached = dims.known_le(weight_bytes, k.machine.l2_bytes // 4)
        self.most_tiles = _TILES_IN_SMALL_BLOCK if self.weights_stay_cached else _TILES_IN_LARGE_BLOCK
        # A slab is the part of a panel that is worked on at once: some taps, or some of the only tap.
        slab_rows = k.machine.l2_bytes // 4 // row_bytes
        self.extent: Dim = self.taps if self.taps > 1 else self.depth
        self.slab = max(1, slab_rows // max(nominal(self.depth), 1)) if self.taps > 1 else slab_rows
        self.has_slabs = not dims.known_le(self.extent, self.slab)
        if isinstance(self.extent, int) and self.has_slabs:
            self.slab = -(-self.extent // -(-self.extent // self.slab))
        self.table = k.scratch(self.taps * TABLE_WIDTH, DType.INT64)
        self.sums = k.scratch((self.most_tiles if self.has_slabs else 1) * TILE_ROWS * self.width, self.dtype)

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
                left = Left(self.table + start * TABLE_WIDTH, count, depth)
            else:
                left = Left(self.table, 1, count, start * self.dot.words)
            part = weights + start * per_extent
            for tile in k.range(begin, end):
                first_row = (block_start + tile) * TILE_ROWS
                height = (rows - first_row).at_most(TILE_ROWS)
                sums = self.sums + (tile * (TILE_ROWS * self.width) if self.has_slabs else 0)
                for is_direct in k.either(height.eq(TILE_ROWS) if self._is_shallow() else False):
                    if is_direct:
                        self._write_shallow_tile(
                            group, group_position, panel * self.width, first_row, weights
                        )
                        continue
                    self._fill_table(group_position, first_row, height)
                    is_last = start + count >= extent if self.has_slabs else k.number(True, DType.BOOL)
                    with k.if_(is_last):
                        self._prefetch_results(group, panel * self.width, first_row, height)
                    ahead = self._prefetch(part, count * per_extent, tile, in_block)
                    for shape in self._tiles(height):
                        multiply(k, shape, left, part, sums, start, ahead)
                    with k.if_(is_last):
                        self._write_results(group, panel * self.width, first_row, height, sums)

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
            and self.result.rank - self.result_group_rank == 2
            and is_multiple(self.columns, self.width)
            and cycles_per_vector(self.epilogue) < _UNROLLED_EPILOGUE_CYCLES
        )

    def _write_shallow_tile(
        self, group: Int, group_position: Sequence[Int], left: Val, first_row: Int, weights: Pointer
    ) -> None:
        """A tile of this kernel's own, whose epilogue takes the sums from registers."""
        k, height = self.k, self.k.number(TILE_ROWS)
        self._fill_table(group_position, first_row, height)
        self._prefetch_results(group, left, first_row, height)
        totals, depth = (
            Accumulators(k, Tile(TILE_ROWS, self.vectors, self.dtype, self.panel_dtype, dot=self.dot)),
            k.size(self.depth),
        )
        for tap in k.range(self.taps):
            rows = [self.table.pointer(tap * TABLE_WIDTH + row, self.dtype) for row in range(TILE_ROWS)]
            totals.add_product(rows, weights + tap * depth * self.pitch, depth)
        outer = k.unravel(group, self.result.shape[: self.result_group_rank])
        for row in range(TILE_ROWS):
            output = Output(k, self.result, self.epilogue, [*outer, first_row + row, 0], self.result.rank - 1)
            for vector, total in enumerate(totals.row(row)):
                output.put(left + vector * self.lanes, Lanes(self.lanes), total)

    def _tiles(self, height: Val) -> Iterator[Tile]:
        """Only a lone row may round differently, so that no result depends on the tile that it falls in."""
        k = self.k
        for rows in k.switch(height, heights(self.rows)):
            is_lone = dims.equal(self.all_rows, 1) if rows == 1 and self.vectors < MIN_ACCUMULATORS else 0
            for splits in k.either(bool(is_lone) if isinstance(is_lone, int) else k.opaque(is_lone).ne(0)):
                yield Tile(rows, self.vectors, self.dtype, self.panel_dtype, splits, self.dot)

    def _result_rows(self, group: Int, first_row: Int, height: Val) -> Iterator[tuple[Int, list[Int]]]:
        k, shape, split = self.k, self.result.shape, self.result_group_rank
        for row in k.range(height):
            yield row, [*k.unravel(group, shape[:split]), *k.unravel(first_row + row, shape[split:-1]), 0]

    def _prefetch_results(self, group: Int, left: Val, first_row: Int, height: Val) -> None:
        """What the epilogue reads and writes then arrives during the arithmetic."""
        k = self.k
        with k.if_(
            k.opaque(dims.product(self.result.shape)) > k.machine.l2_bytes // 2 // self.dtype.itemsize
        ):
            for _, position in self._result_rows(group, first_row, height):
                prefetch_row(k, self.result, self.epilogue, position, left, self.width)

    def _write_results(self, group: Int, left: Val, first_row: Int, height: Val, sums: Pointer) -> None:
        k = self.k
        whole_panels = is_multiple(self.columns, self.width)
        count = self.width if whole_panels else (k.opaque(self.columns) - left).at_most(self.width)
        for row, position in self._result_rows(group, first_row, height):
            output = Output(k, self.result, self.epilogue, position, len(position) - 1)
            # One wide vector interleaves its parts' long chains of dependent instructions.
            step = self.width if whole_panels else self.lanes
            for column, lanes in k.sweep(0, count, step, whole=is_multiple(self.columns, step)):
                output.put(left + column, lanes, (sums + row * self.width + column).load(Lanes(step)))

    def _fill_table(self, group_position: Sequence[Int], first_row: Int, height: Val) -> None:
        k, formulas = self.k, [self.left, *self.coordinates]
        row_shape = self.left.shape[self.left_group_rank :]
        if not self.window and len(row_shape) == 1:
            first, stride = k.address(self.left, [*group_position, first_row]), k.size(self.left.strides[-1])
            for row in range(TILE_ROWS):
                self.table[row] = (first + row * stride).address
            return
        columns = [k.stack(TABLE_WIDTH) if self.window else self.table for _ in formulas]
        for index, position in self._row_positions(first_row, height, row_shape):
            here = [*group_position, *position]
            columns[0][index] = k.address(self.left, here).address
            for column, coordinate in zip(columns[1:], self.coordinates, strict=True):
                column[index] = k.offset(coordinate.strides, here) + k.size(coordinate.load.offset)
        if self.window:
            addresses, *coordinates = (column.load(Lanes(TABLE_WIDTH)) for column in columns)
            self._fill_taps(self.window, 0, addresses, coordinates, None)

    def _row_positions(
        self, first_row: Int, height: Val, shape: Sequence[Dim]
    ) -> Iterator[tuple[Int, list[Val]]]:
        """Counts like an odometer, which is much quicker than dividing for each row."""
        k = self.k
        digits = [k.variable(index) for index in k.unravel(first_row, shape)]
        for row in k.range(height):
            yield row, [digit.value for digit in digits]
            carry: Int = 1
            for digit, size in zip(digits[:0:-1], shape[:0:-1], strict=True):
                following = digit.value + carry
                wraps = following.eq(k.size(size))
                digit.value, carry = wraps.select(0, following), wraps.to(DType.INT64)
            digits[0].value += carry

    def _fill_taps(
        self,
        axes: Sequence[TapAxis],
        tap: Int,
        addresses: Val,
        coordinates: Sequence[Val],
        inside: Val | None,
    ) -> None:
        k = self.k
        if not axes:
            if inside is not None and self.zeros:
                addresses = inside.select(addresses, k.start_of(self.zeros).address)
            (self.table + tap * TABLE_WIDTH).store(addresses)
            return
        axis, *inner = axes
        for index in k.range(axis.taps):
            within, rest = inside, coordinates
            if axis.limit is not None:
                fits, rest = (
                    (coordinates[0] + index * axis.dilation).is_index_below(k.size(axis.limit)),
                    coordinates[1:],
                )
                within = fits if inside is None else inside & fits
            moved = addresses + index * k.size(axis.stride * self.left.dtype.itemsize)
            self._fill_taps(inner, tap * axis.taps + index, moved, rest, within)


def against(panels: Formula, leading: Sequence[Dim]) -> Formula:
    """Panels `[..., panels, depth, width]` as a `Product` takes them. Their leading axes broadcast."""
    return panels.viewed((*panels.shape[:-3], dims.product(panels.shape[-3:]))).broadcast(
        (*leading, dims.product(panels.shape[-3:]))
    )
