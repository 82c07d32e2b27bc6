"""3x3 convolution by Winograd's F(4, 3) or F(2, 3), which multiply 4 and 2.25 times less.

A 1-D kernel of any length and dilation is cut into pieces of 3 taps, which count as more channels.
A block of tiles is transformed, multiplied and transformed back while it stays in one core's cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from graphkiln.ir import Array, Dim, DType, dims
from graphkiln.ops import Window
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Function, Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.kernels.formula_vectors import Output
from graphkiln.targets.cpu.kernels.matmul.packing import packed_array, panel_vectors
from graphkiln.targets.cpu.kernels.matmul.tile import (
    ALL_HEIGHTS,
    TABLE_WIDTH,
    TILE_ROWS,
    Left,
    Prefetch,
    Tile,
    multiply,
    point_at_rows,
)
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Target, Work, Writer, is_multiple
from graphkiln.targets.cpu.program.frame import THREADS

F32 = DType.FLOAT32
_BLOCK = 3 * TILE_ROWS  # tiles
_TRANSFORM_CYCLES = 7  # for each point of a tile, and each vector of channels in or out
_MEMORY_BYTES_PER_CYCLE = 5
_MAX_WIDENED_WEIGHTS = 1 << 20  # transformed weights are float32, so a large narrow layer goes without
_MAX_PIECED_DEPTH = 2048  # more would push a block's points out of the cache

_WEIGHT_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


def _spread_points(d: Sequence[Val]) -> list[Val]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd, near, far = d[2].fma(-4, d[4]), d[1].fma(-4, d[3]), d[4] - d[2], d[3] - d[1]
    first, last = d[0].fma(4, d[2].fma(-5, d[4])), d[1].fma(4, d[3].fma(-5, d[5]))
    return [first, even + odd, even - odd, far.fma(2, near), far.fma(-2, near), last]


def _gather_points(m: Sequence[Val]) -> list[Val]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        far_gap.fma(2, near_gap),
        far_sum.fma(4, near_sum),
        far_gap.fma(8, near_gap) + m[5],
    ]


def _along_each_axis(
    rank: int,
    side: int,
    transform: Callable[[Sequence[Val]], list[Val]],
    read: Callable[[int], Val],
    write: Callable[[int, Val], None],
) -> None:
    """Transform a line, or a square's columns and then its rows. Points are numbered row by row."""
    columns = [
        transform([read(row * side + column) for row in range(side)]) if rank == 2 else [read(column)]
        for column in range(side)
    ]
    for index, row in enumerate(zip(*columns, strict=True)):
        values = transform(row)
        for column, value in enumerate(values):
            write(index * len(values) + column, value)


def _transform_input(f: Function, rank: int, side: int, is_ragged: bool) -> None:
    pixels = f.pointer_parameter()
    channels = f.integer_parameter()
    points = f.pointer_parameter(F32)
    pitch = f.integer_parameter()
    width = f.machine.lanes()

    def one_vector(channel: Int) -> None:
        lanes = f.first_lanes(channels - channel if is_ragged else width, width)
        _along_each_axis(
            rank,
            side,
            _spread_points,
            lambda point: (pixels.pointer(point, F32) + channel).load(lanes),
            lambda point, value: (points + channel + point * pitch).store(value),
        )

    for channel in f.range(0, channels, width):
        one_vector(channel)


def _transform_output(f: Function, rank: int, side: int, width: int, pitch: int) -> None:
    points, pixels, lanes = f.pointer_parameter(F32), f.pointer_parameter(F32), Lanes(f.machine.lanes())

    def one_vector(column: Int) -> None:
        _along_each_axis(
            rank,
            side,
            _gather_points,
            lambda point: (points + column + point * pitch).load(lanes),
            lambda pixel, value: (pixels + column + pixel * width).store(value),
        )

    for column in f.range(0, width, lanes.width):
        one_vector(column)


@dataclass
class Winograd(CpuRoutine):
    """Operands: the input, weights `[panels, points, channels, width]`, and a pixel of zeros.

    A unit is one block of tiles against one panel.
    """

    size: int
    window: Window
    fuses_along = -1

    def write(self, k: Writer, kernel: Kernel) -> Work:
        return (_LineWriter if self.window.rank == 1 else _SquareWriter)(k, self, kernel).write()


class _WinogradWriter:
    """A subclass says where the pixels of a tile are."""

    def __init__(self, k: Writer, routine: Winograd, kernel: Kernel) -> None:
        self.k, self.size, self.window = k, routine.size, routine.window
        self.x, self.weights, self.zeros = kernel.operands
        self.result, self.epilogue = with_epilogue(kernel)
        self.panels, self.point_count, self.channels, self.width = (
            nominal(size) for size in self.weights.shape
        )
        self.side, self.lanes = self.size + 2, k.machine.lanes()
        self.grid = self.result.shape[0], *_tile_grid(self.window, self.size)
        self.tiles = dims.product(self.grid)
        # An extra cache line between points keeps them out of each other's cache sets.
        self.row = -(-self.channels // self.lanes) * self.lanes
        self.input_pitch, self.output_pitch = _BLOCK * self.row + 16, _BLOCK * self.width + 16
        self.inputs = k.scratch(self.point_count * self.input_pitch, F32)
        self.outputs = k.scratch(self.point_count * self.output_pitch, F32)

    def write(self) -> Work:
        k, share = self.k, dims.ceil_div(self.tiles * self.panels, THREADS)
        size = dims.clamp(share, 1, _BLOCK)  # smaller blocks only where threads would otherwise be idle
        blocks = dims.ceil_div(self.tiles, size)
        for (block,), begin, end in k.runs([blocks, self.panels]):
            first = k.number(block * k.size(size))
            count = (k.size(self.tiles) - first).at_most(k.size(size))
            for tile in k.range(count):
                self._spread(first + tile, self.inputs + tile * self.row)
            for panel in k.range(begin, end):
                self._multiply(panel, count)
                for tile in k.range(count):
                    self._gather(first + tile, self.outputs + tile * self.width, panel * self.width)
        cycles = size * (self.point_count * self.channels * self.width // self.lanes)
        operations = 2 * dims.product([*self.window.kernel, self.x.shape[-1], *self.result.shape])
        return Work(blocks * self.panels, cycles, operations)

    def _spread(self, tile: Val, points: Pointer) -> None:
        """Transform a tile of the input."""
        raise NotImplementedError

    def _outputs(self, tile: Val) -> Iterator[tuple[Int, list[Int]]]:
        """The number in the tile, and the position in the result, of each pixel that exists."""
        raise NotImplementedError

    def _transform(self, pixels: Pointer, channels: int, points: Pointer) -> None:
        transform = self.k.unit.shared(
            _transform_input, self.window.rank, self.side, channels % self.lanes != 0
        )
        self.k.call(transform, pixels, channels, points, self.input_pitch)

    def _multiply(self, panel: Int, count: Val) -> None:
        k, table, matrix = self.k, self.k.stack(TABLE_WIDTH), self.channels * self.width
        stays_cached = self.panels * self.point_count * matrix * F32.itemsize <= k.machine.l2_bytes // 4
        pace = self.width * F32.itemsize // ((count + TILE_ROWS - 1) // TILE_ROWS)
        for point in k.range(self.point_count):
            weights = k.address(self.weights, [panel, point])
            for row in k.range(0, count, TILE_ROWS):
                point_at_rows(k, table, self.inputs + point * self.input_pitch + row * self.row, self.row)
                ahead = (weights + matrix).of(DType.UINT8) + row // TILE_ROWS * pace * self.channels
                sums = self.outputs + point * self.output_pitch + row * self.width
                for height in k.switch((count - row).at_most(TILE_ROWS), ALL_HEIGHTS):
                    tile = Tile(height, self.width // self.lanes, F32, F32)
                    prefetch = None if stays_cached else Prefetch(ahead, pace)
                    multiply(k, tile, Left(table, 1, self.channels), weights, sums, 0, prefetch)

    def _gather(self, tile: Val, points: Pointer, first_channel: Int) -> None:
        k, rank, channels = self.k, self.window.rank, self.result.shape[-1]
        pixels = k.stack(self.size**rank * self.width, F32)
        k.call(
            k.unit.shared(_transform_output, rank, self.side, self.width, self.output_pitch), points, pixels
        )
        count = (
            self.width
            if is_multiple(channels, self.width)
            else k.minimum(k.size(channels) - first_channel, self.width)
        )
        for number, position in self._outputs(tile):
            output = Output(k, self.result, self.epilogue, [*position, 0], rank + 1)
            pixel = pixels + number * self.width
            step = self.width if is_multiple(channels, self.width) else self.lanes
            for index, lanes in k.sweep(0, count, step, whole=is_multiple(channels, step)):
                output.put(first_channel + index, lanes, (pixel + index).load(Lanes(step)))


class _SquareWriter(_WinogradWriter):
    def _corner(self, tile: Val) -> tuple[Int, Int, Int]:
        image, row, column = self.k.unravel(tile, self.grid)
        return image, row * self.size, column * self.size

    def _spread(self, tile: Val, points: Pointer) -> None:
        k, x, before = self.k, self.x, self.window.before
        image, top, left = self._corner(tile)
        columns = k.lane_numbers(TABLE_WIDTH) + (left - k.size(before[1]))
        inside, pixels = columns.is_index_below(k.size(x.shape[2])), k.stack(self.point_count + TABLE_WIDTH)
        offsets = columns * k.size(x.strides[2] * F32.itemsize)
        for index in range(self.side):
            row = k.number(top + index - k.size(before[0]))
            is_real = inside & row.is_index_below(k.size(x.shape[1]))
            addresses = offsets + k.address(x, [image, row]).address
            (pixels + index * self.side).store(is_real.select(addresses, k.start_of(self.zeros).address))
        self._transform(pixels, self.channels, points)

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

    def _spread(self, tile: Val, points: Pointer) -> None:
        k, x, channels = self.k, self.x, nominal(self.x.shape[-1])
        image, start, dilation = self._start(tile)
        first = k.lane_numbers(TABLE_WIDTH) * dilation + (start - k.opaque(self.window.before[0]))
        pixels = k.stack(TABLE_WIDTH)
        for piece in k.range(self.channels // channels):
            at = first + dilation * 3 * piece
            addresses = at * k.size(x.strides[1] * F32.itemsize) + k.address(x, [image]).address
            pixels.store(
                at.is_index_below(k.size(x.shape[1])).select(addresses, k.start_of(self.zeros).address)
            )
            self._transform(pixels, channels, points + piece * channels)

    def _outputs(self, tile: Val) -> Iterator[tuple[Int, list[Int]]]:
        k, (image, start, dilation) = self.k, self._start(tile)
        for number in k.range(self.size):
            position = dilation * number + start
            with k.if_(position < k.size(self.window.output[0])):
                yield number, [image, position]


def _tile_grid(window: Window, size: int) -> tuple[Dim, ...]:
    if window.rank == 1:
        return dims.ceil_div(window.output[0], size * window.dilations[0]), window.dilations[0]
    return tuple(dims.ceil_div(length, size) for length in window.output)


def best_tile_size(target: Target, x: Formula, window: Window, weights: Formula) -> int | None:
    """4 or 2, or None if the direct method should be as quick. Larger tiles mean more weights to fetch."""
    channels, outputs = (nominal(size) for size in weights.shape[-2:])
    lanes, depth = target.machine.lanes(), -(-window.kernel[0] // 3) * channels
    is_square = (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    is_line = (
        window.strides == (1,)
        and window.kernel[0] >= 3
        and channels % lanes == 0
        and depth <= _MAX_PIECED_DEPTH
    )
    if not (target.winograd and (is_square or is_line) and x.dtype is F32):
        return None
    typical = replace(window, output=tuple(nominal(size) for size in window.output))

    def cycles(tiles: Sequence[Dim], points: int, depth: int, transform: int) -> float:
        count = nominal(dims.product(tiles))
        products = count * points * depth * -(-outputs // lanes)
        fetching = points * depth * outputs * F32.itemsize / _MEMORY_BYTES_PER_CYCLE
        return max(products, fetching) + count * points * transform * (
            -(-depth // lanes) - (-outputs // lanes)
        )

    costs: dict[int | None, float] = {
        None: 0.9 * cycles(typical.output, math.prod(window.kernel), channels, 0),
        **{
            n: cycles(_tile_grid(typical, n), (n + 2) ** window.rank, depth, _TRANSFORM_CYCLES)
            for n in (2, 4)
            if weights.dtype is F32 or (n + 2) ** window.rank * depth * outputs <= _MAX_WIDENED_WEIGHTS
        },
    }
    return min(costs, key=costs.__getitem__)


def winograd(s: Scheduler, x: Formula, window: Window, weights: Array, size: int) -> Formula:
    """`x` and the result are channels-last, and `weights` is `[*kernel, channels, outputs]`."""
    channels, outputs = weights.shape[-2:]
    if window.rank == 1:
        whole_pieces = np.pad(weights, [(0, -len(weights) % 3), (0, 0), (0, 0)])
        weights = whole_pieces.reshape(-1, 3, channels, outputs).swapaxes(0, 1)
    transform = reduce(np.kron, [_WEIGHT_TRANSFORMS[size]] * window.rank).astype(np.float32)
    points = np.einsum(
        "pt,tw->pw", transform, weights.astype(np.float32, copy=False).reshape(3**window.rank, -1)
    )
    width = panel_vectors(s.target.machine, F32, outputs) * s.target.machine.lanes()
    panels = np.swapaxes(packed_array(points.reshape(len(points), -1, outputs), width), 0, 1)
    operands = (
        x,
        Formula.of(Buffer(F32, panels.shape, panels)),
        Formula.constant(np.zeros(channels, np.float32)),
    )
    result = s.allocate(F32, (x.shape[0], *window.output, outputs))
    s.launch(Winograd(size, window), operands, result)
    return result
