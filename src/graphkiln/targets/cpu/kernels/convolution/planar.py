"""Pooling and small convolutions with vectors along the width, for images whose channels are few or apart.

for each image, output channel, row, and block of columns:
    total = 0, or the lowest value
    for each column of the window:
        for each input channel of the group, and each row of the window that is inside the image:
            total = combine(total, weight * the input's row, shifted, and masked at the image's edges)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from graphkiln.ir import DType, dims
from graphkiln.ops import Window
from graphkiln.ops.reductions import Combiner, identity_of
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.emit.conversions import decode, register_type
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.kernels.convolution.sliding import coordinate
from graphkiln.targets.cpu.kernels.formula_vectors import Output
from graphkiln.targets.cpu.kernels.maps.elementwise import cycles_per_vector
from graphkiln.targets.cpu.kernels.strided import MAX_SHUFFLED_STRIDE
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_MAX_VECTORS = 4  # in a block: enough to hide an addition's latency, and the cost of the loops over taps
FEW_CHANNELS = 4  # these fill a quarter of the widest vector
_MIN_COLUMNS = 12  # with fewer, too much of a vector along the width is idle


@dataclass
class Planar(CpuRoutine):
    """Operands: the input, contiguous along its width, and for a convolution weights as ONNX has them."""

    window: Window
    combine: Combiner
    group_outputs: int = 1
    fuses_along = -1

    def write(self, k: Writer, kernel: Kernel) -> Work:
        result, epilogue = with_epilogue(kernel)
        *outer, columns = result.shape
        writer, lanes = _PlanarWriter(k, self, kernel), k.machine.lanes(kernel.operands[0].dtype)
        vectors = _MAX_VECTORS if self.window.strides[-1] == 1 else _MAX_VECTORS // 2
        while vectors > 1 and nominal(columns) <= vectors // 2 * lanes:
            vectors //= 2
        width = vectors * lanes
        grid = [*outer, dims.ceil_div(columns, width)]
        for position, begin, end in k.runs(grid):
            output = Output(k, result, epilogue, [*position, 0], len(outer))
            stop = (end * width).at_most(k.size(columns))
            for first, block in k.sweep(begin * width, stop, width):
                output.put(first, block, writer.total(position, first, block))
        taps = math.prod(self.window.kernel) * writer.depth
        operations = dims.product(result.shape) * taps * len(kernel.operands)
        return Work(dims.product(grid), vectors * (2 * taps + cycles_per_vector(epilogue)), operations)


class _PlanarWriter:
    def __init__(self, k: Writer, routine: Planar, kernel: Kernel) -> None:
        self.k, self.routine, self.window = k, routine, routine.window
        self.x, *weights = kernel.operands
        self.weights = weights[0] if weights else None
        self.depth = self.weights.shape[1] if self.weights else 1
        self.neutral = k.number(identity_of(routine.combine, self.x.dtype), register_type(self.x.dtype))

    def total(self, position: Sequence[Int], first: Int, lanes: Lanes) -> Val:
        """Of the block of columns that starts at `first`."""
        k, window = self.k, self.window
        corner, total = coordinate(k, window, -1, first, 0), k.variable(self.neutral, lanes=lanes.width)
        reach = (window.kernel[-1] - 1) * window.dilations[-1] + lanes.width * window.strides[-1]
        is_inside = lanes.mask is None and (corner >= 0) & (corner + reach <= k.size(self.x.shape[-1]))
        for inside in k.either(is_inside):
            for tap in k.range(window.kernel[-1]):
                at = corner + tap * window.dilations[-1]
                self._include_column(total, position, tap, at, self._lanes(at, lanes.width, inside))
        return total.value

    def _include_column(
        self, total: Variable, position: Sequence[Int], tap: Int, at: Val, lanes: Lanes
    ) -> None:
        k, (image, output, *rows) = self.k, position
        for member, *taps in k.positions([self.depth, *self.window.kernel[:-1]]):
            coordinates = [
                coordinate(k, self.window, axis, *pair)
                for axis, pair in enumerate(zip(rows, taps, strict=True))
            ]
            tests = (y.is_index_below(k.size(n)) for y, n in zip(coordinates, self.x.shape[2:], strict=False))
            with k.if_(reduce(Val.__and__, tests, k.number(True, DType.BOOL))):
                channel = output // self.routine.group_outputs * k.size(self.depth) + member
                value = self._read(k.address(self.x, [image, channel, *coordinates]) + at, lanes)
                if self.weights is None:
                    total.value = ELEMENTWISE[self.routine.combine](total.value, value)
                else:
                    weight = k.address(self.weights, [output, member, *taps, tap]).load()
                    total.value = value.fma(decode(weight, self.weights.dtype), total.value)

    def _lanes(self, at: Val, width: int, is_inside: bool) -> Lanes:
        """What one tap loads, from `at` on. For a small stride, that includes the elements between."""
        k, stride, size = self.k, self.window.strides[-1], self.k.size(self.x.shape[-1])
        if stride > MAX_SHUFFLED_STRIDE:
            return Lanes(
                width, None if is_inside else (k.lane_numbers(width) * stride + at).is_index_below(size)
            )
        width *= stride
        if is_inside:
            return Lanes(width)
        low, high = (bound.at_least(0).at_most(width).to(DType.INT32) for bound in (-at, size - at))
        return Lanes(width, (k.lane_numbers(width, DType.INT32) - low).is_index_below(high - low))

    def _read(self, start: Pointer, lanes: Lanes) -> Val:
        stride = self.window.strides[-1]
        is_gathered = stride > MAX_SHUFFLED_STRIDE
        if is_gathered:
            raw = start.gather(self.k.lane_numbers(lanes.width) * stride, lanes)
        else:
            raw = start.load(lanes)
        value = decode(raw, self.x.dtype)
        value = value if lanes.mask is None else lanes.mask.select(value, self.neutral)
        return value if is_gathered or stride == 1 else value.shuffle(range(0, lanes.width, stride))


def _lies_in_planes(x: Formula) -> bool:
    """Whether a channels-first tensor has its width innermost in memory."""
    return [axis for axis in x.order() if x.shape[axis] != 1][-1:] == [x.rank - 1]


def suits_planes(x: Formula, window: Window) -> bool:
    columns, channels = nominal(window.output[-1]), nominal(x.shape[1])
    is_wide = columns >= min(_MIN_COLUMNS, channels)
    return is_wide and (channels <= FEW_CHANNELS or _lies_in_planes(x))


def slide_in_planes(
    s: Scheduler,
    x: Formula,
    window: Window,
    combine: Combiner,
    weights: Formula | None = None,
    groups: int = 1,
) -> Formula:
    """`x` and the result are channels-first."""
    channels = weights.shape[0] if weights else x.shape[1]
    result = s.allocate(x.dtype.wide, (x.shape[0], channels, *window.output))
    routine = Planar(window, combine, nominal(channels) // groups if weights else 1)
    s.launch(routine, [x, *([weights] if weights else [])], result)
    return result
