"""3x3 convolution by Winograd's F(4, 3) or F(2, 3), which multiply 4 and 2.25 times less.

    for each block of tiles:                     a tile is 4x4 or 2x2 pixels of the output
        points[tile] = spread(the tile's input)
        for each panel of output channels:
            for each point: products[:, point] = points[:, point] @ weights[point]
            for each tile: output = gather(products[tile])

A block stays in one core's cache throughout. A 1-D kernel of any length and dilation is cut into pieces of
3 taps, which count as more channels. A tile with a NaN, or a value far above its neighbours, is "wild": the
method would spread that value to outputs that do not read it, so the tile is convolved directly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphkiln.ir import Dim, DType, dims
from graphkiln.ops import Window
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.convolution.winograd_transforms import (
    F32,
    is_wild,
    transform_input,
    transform_output,
)
from graphkiln.targets.cpu.kernels.formula_vectors import Output
from graphkiln.targets.cpu.kernels.matmul.row_conversion import convert_row, converted_length
from graphkiln.targets.cpu.kernels.matmul.tile import (
    TABLE_WIDTH,
    Left,
    Prefetch,
    by_height,
    multiply,
    point_at_rows,
)
from graphkiln.targets.cpu.kernels.writer import THREADS, CpuRoutine, Work, Writer, is_multiple

_LEAST_BLOCK = 18  # tiles: enough to share each fetch of weights, with all their points still in cache

_GAP = 16  # floats between points: a cache line, which keeps them out of each other's cache sets
# Where a row of a tile's input pixels are, from so far down and across. Padding is the pixel of zeros.
_Addresses = Callable[[Int, Int], Val]


@dataclass
class Winograd(CpuRoutine):
    """Operands: the input, weights `[panels, points, channels, width]`, the direct method's weights
    `[panels, taps * channels, width]`, and a pixel of zeros. A unit is a block of tiles against one panel.
    """

    size: int
    window: Window
    microkernel: Microkernel
    fuses_along = -1

    def write(self, k: Writer, kernel: Kernel) -> Work:
        return (_LineWriter if self.window.rank == 1 else _SquareWriter)(k, self, kernel).write()


class _WinogradWriter:
    """A subclass says where the pixels of a tile are."""

    def __init__(self, k: Writer, routine: Winograd, kernel: Kernel) -> None:
        self.k, self.size, self.window = k, routine.size, routine.window
        self.microkernel = routine.microkernel
        self.block = _LEAST_BLOCK + -_LEAST_BLOCK % self.microkernel.rows
        self.x, self.weights, self.direct_weights, self.zeros = kernel.operands
        self.result, self.epilogue = with_epilogue(kernel)
        self.panels, self.point_count, self.panel_rows, self.width = map(nominal, self.weights.shape)
        self.pixel_channels = nominal(self.x.shape[-1])
        self.channels = self.pixel_channels * -(-self.window.kernel[0] // 3)  # of all the pieces
        self.side, self.lanes = self.size + 2, k.machine.lanes()
        self.grid = self.result.shape[0], *tile_grid(self.window, self.size)
        self.tiles = dims.product(self.grid)
        self.plain_row = self.row = -(-self.channels // self.lanes) * self.lanes
        if self.microkernel.converts_rows:
            self.row = converted_length(self.microkernel, self.channels)
        self.input_pitch, self.output_pitch = self.block * self.row + _GAP, self.block * self.width + _GAP
        self.inputs = k.scratch(self.point_count * self.input_pitch, F32)
        self.outputs = k.scratch(self.point_count * self.output_pitch, F32)
        self.is_wild = k.scratch(self.block, DType.INT64)

    def write(self) -> Work:
        k, share = self.k, dims.ceil_div(self.tiles * self.panels, THREADS)
        size = dims.clamp(share, 1, self.block)  # smaller blocks only where threads would otherwise be idle
        blocks = dims.ceil_div(self.tiles, size)
        for (block,), begin, end in k.runs([blocks, self.panels]):
            first = k.number(block * k.size(size))
            count = (k.size(self.tiles) - first).at_most(k.size(size))
            for tile in k.range(count):
                self.is_wild[tile] = self._spread(first + tile, self.inputs + tile * self.row)
            for panel in k.range(begin, end):
                self._multiply(panel, count)
                for tile in k.range(count):
                    pixels = k.stack(self.size**self.window.rank * self.width, F32)
                    self._gather(self.outputs + tile * self.width, pixels)
                    with k.if_(self.is_wild[tile].ne(0), rare=True):
                        self._convolve_directly(first + tile, panel, pixels)
                    self._put(first + tile, pixels, panel * self.width)
        cycles = size * (self.point_count * self.channels * self.width // self.lanes)
        operations = 2 * dims.product([*self.window.kernel, self.x.shape[-1], *self.result.shape])
        return Work(blocks * self.panels, cycles, operations)

    def _inputs(self, tile: Val) -> _Addresses:
        raise NotImplementedError

    def _witnesses(self, tile: Val) -> Iterator[tuple[Int, Int]]:
        """The pixels in the middle of a tile, or the nearest that are not padding. Each output reads one."""
        raise NotImplementedError

    def _outputs(self, tile: Val) -> Iterator[tuple[Int, list[Int]]]:
        """The number in the tile, and the position in the result, of each pixel that exists."""
        raise NotImplementedError

    def _spread(self, tile: Val, points: Pointer) -> Val:
        """Transform a tile of the input. Gives 1 if it is wild."""
        k, rank, channels, addresses = self.k, self.window.rank, self.pixel_channels, self._inputs(tile)
        pixels, energy = k.stack(self.point_count + TABLE_WIDTH), k.stack(self.lanes, F32)
        is_ragged = channels % self.lanes != 0
        form, plain, pitch = self.microkernel, points, self.input_pitch
        if form.converts_rows:
            pitch = self.plain_row + _GAP
            plain = k.scratch(self.point_count * pitch, F32)
        energy.store(k.number(0, F32).spread(self.lanes))
        for piece in k.range(self.channels // channels):
            for down in range(self.side ** (rank - 1)):
                (pixels + down * self.side).store(addresses(down, piece * 3))
            transform = k.unit.shared(transform_input, rank, self.side, is_ragged)
            k.call(transform, pixels, channels, plain + piece * channels, pitch, energy)
        for point in k.range(self.point_count if form.converts_rows else 0):
            convert_row(k, form, plain + point * pitch, self.channels, points + point * self.input_pitch)
        witnesses = k.stack(2**rank)
        for index, (row, column) in enumerate(self._witnesses(tile)):
            is_square = rank == 2  # whose whole table is still there
            witnesses[index] = pixels[row * self.side + column] if is_square else addresses(0, column).lane(0)
        return k.call(k.unit.shared(is_wild, 2**rank, is_ragged), witnesses, channels, energy)

    def _convolve_directly(self, tile: Val, panel: Int, pixels: Pointer) -> None:
        """One product for each row of the tile's outputs, with a tap for each position in the kernel."""
        k, addresses, taps = self.k, self._inputs(tile), math.prod(self.window.kernel)
        table, across = k.scratch(taps * TABLE_WIDTH, DType.INT64), self.window.kernel[-1]
        shape = Microkernel(
            dtype=F32,
            panel_dtype=self.direct_weights.dtype,
            lanes=self.lanes,
            vectors=self.microkernel.vectors,
            rows=self.size,
        )
        for row in k.range(self.size ** (self.window.rank - 1)):
            for tap in k.range(taps):
                (table + tap * TABLE_WIDTH).store(addresses(row + tap // across, tap % across))
            weights, sums = k.address(self.direct_weights, [panel]), pixels + row * self.size * self.width
            multiply(k, shape, Left(table, taps, self.pixel_channels), weights, sums)

    def _multiply(self, panel: Int, count: Val) -> None:
        k, table, matrix = self.k, self.k.stack(TABLE_WIDTH), self.panel_rows * self.width
        stays_cached = self.panels * self.point_count * matrix * F32.itemsize <= k.machine.l2_bytes // 4
        rows, steps = self.microkernel.rows, -(-self.channels // self.microkernel.elements)
        pace = self.width * F32.itemsize // ((count + rows - 1) // rows)
        for point in k.range(self.point_count):
            weights = k.address(self.weights, [panel, point])
            for row in k.range(0, count, rows):
                first = self.inputs + point * self.input_pitch + row * self.row
                point_at_rows(k, rows, table, first, self.row)
                ahead = (weights + matrix).of(DType.UINT8) + row // rows * pace * self.panel_rows
                sums = self.outputs + point * self.output_pitch + row * self.width
                for tile in by_height(k, self.microkernel, (count - row).at_most(rows)):
                    prefetch = None if stays_cached else Prefetch(ahead, pace)
                    multiply(k, tile, Left(table, 1, steps), weights, sums, 0, prefetch)

    def _gather(self, points: Pointer, pixels: Pointer) -> None:
        transform = self.k.unit.shared(
            transform_output, self.window.rank, self.side, self.width, self.output_pitch
        )
        self.k.call(transform, points, pixels)

    def _put(self, tile: Val, pixels: Pointer, first_channel: Int) -> None:
        k, rank, channels = self.k, self.window.rank, self.result.shape[-1]
        is_whole = is_multiple(channels, self.width)
        count = self.width if is_whole else k.minimum(k.size(channels) - first_channel, self.width)
        for number, position in self._outputs(tile):
            output = Output(k, self.result, self.epilogue, [*position, 0], rank + 1)
            pixel = pixels + number * self.width
            step = self.width if is_whole else self.lanes
            for index, lanes in k.sweep(0, count, step, whole=is_multiple(channels, step)):
                output.put(first_channel + index, lanes, (pixel + index).load(Lanes(step)))


class _SquareWriter(_WinogradWriter):
    def _corner(self, tile: Val) -> tuple[Int, Int, Int]:
        image, row, column = self.k.unravel(tile, self.grid)
        return image, row * self.size, column * self.size

    def _inputs(self, tile: Val) -> _Addresses:
        k, x, before = self.k, self.x, self.window.before
        image, top, left = self._corner(tile)

        def addresses(down: Int, across: Int) -> Val:
            row = k.number(top + down - k.size(before[0]))
            columns = k.lane_numbers(TABLE_WIDTH) + (left + across - k.size(before[1]))
            is_real = columns.is_index_below(k.size(x.shape[2])) & row.is_index_below(k.size(x.shape[1]))
            inside = columns * k.size(x.strides[2] * F32.itemsize) + k.address(x, [image, row]).address
            return is_real.select(inside, k.start_of(self.zeros).address)

        return addresses

    def _witnesses(self, tile: Val) -> Iterator[tuple[Int, Int]]:
        k, (_, *corner) = self.k, self._corner(tile)

        def along(axis: int) -> list[Int]:
            first = k.size(self.window.before[axis]) - corner[axis]
            last = k.maximum(first + k.size(self.x.shape[1 + axis] - 1), 0)
            return [k.minimum(k.maximum(self.size // 2 + n, first), last) for n in range(2)]

        return itertools.product(along(0), along(1))

    def _outputs(self, tile: Val) -> Iterator[tuple[Int, list[Int]]]:
        k, (height, width) = self.k, self.window.output
        image, top, left = self._corner(tile)
        for row in k.range(k.minimum(k.size(height) - top, self.size)):
            for column in k.range(k.minimum(k.size(width) - left, self.size)):
                yield row * self.size + column, [image, top + row, left + column]


class _LineWriter(_WinogradWriter):
    """The pixels of a tile are a dilation apart. Layers that differ only in that share their code."""

    def _start(self, tile: Val) -> tuple[Int, Int, Val]:
        k, dilation = self.k, self.k.opaque(self.window.dilations[0])
        image, stretch = k.unravel(tile // dilation, self.grid[:2])
        return image, dilation * self.size * stretch + tile % dilation, dilation

    def _inputs(self, tile: Val) -> _Addresses:
        k, x, (image, start, dilation) = self.k, self.x, self._start(tile)
        first = k.lane_numbers(TABLE_WIDTH) * dilation + (start - k.opaque(self.window.before[0]))

        def addresses(_: Int, across: Int) -> Val:
            at = first + dilation * across
            inside = at * k.size(x.strides[1] * F32.itemsize) + k.address(x, [image]).address
            return at.is_index_below(k.size(x.shape[1])).select(inside, k.start_of(self.zeros).address)

        return addresses

    def _witnesses(self, tile: Val) -> Iterator[tuple[Int, Int]]:
        k, (_, start, dilation) = self.k, self._start(tile)
        first = start - k.opaque(self.window.before[0])
        for n in range(2):
            index = k.variable(self.size // 2 + n)
            with k.while_(lambda: first + index.value * dilation < 0):
                index.value += 1
            with k.while_(lambda: first + index.value * dilation >= k.size(self.x.shape[1])):
                index.value -= 1
            yield 0, index.value

    def _outputs(self, tile: Val) -> Iterator[tuple[Int, list[Int]]]:
        k, (image, start, dilation) = self.k, self._start(tile)
        for number in k.range(self.size):
            position = dilation * number + start
            with k.if_(position < k.size(self.window.output[0])):
                yield number, [image, position]


def tile_grid(window: Window, size: int) -> tuple[Dim, ...]:
    if window.rank == 1:
        return dims.ceil_div(window.output[0], size * window.dilations[0]), window.dilations[0]
    return tuple(dims.ceil_div(length, size) for length in window.output)
