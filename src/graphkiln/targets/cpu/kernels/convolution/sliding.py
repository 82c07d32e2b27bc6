"""Pooling, and convolution that is depthwise or in small groups, with vectors across the channels.

    for each image, output row, and vector of channels:
        for each column:
            y = combine(weight[tap] * x[the pixel that the tap meets, or else the padding] for each tap)

A small window keeps its weights in registers. A large one does several columns at once, to share its loads.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from graphkiln.ir import Dim, DType, Shape, dims
from graphkiln.ops import Window
from graphkiln.ops.reductions import Combiner, identity_of
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.emit.conversions import decode, register_type
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.isa.machine import CACHE_LINE
from graphkiln.targets.cpu.kernels.formula_vectors import Output
from graphkiln.targets.cpu.kernels.maps.elementwise import cycles_per_vector
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer, is_multiple

_MAX_UNROLLED_TAPS = 16  # their weights take half of the registers
_MAX_UNROLLED_ROW = 32  # of a large window; a longer row would only lengthen the code
_COLUMNS_IN_BLOCK = 7  # enough sums to hide latency, and it divides the widths of ImageNet's models


def channels_last(x: Formula) -> Formula:
    return x.transposed([0, *range(2, x.rank), 1])


def channels_first(x: Formula) -> Formula:
    return x.transposed([0, x.rank - 1, *range(1, x.rank - 1)])


def taps_first(weights: Formula) -> Formula:
    """A convolution's weights as `[*kernel, depth, outputs]`."""
    return weights.transposed([*range(2, weights.rank), 1, 0])


def is_padded(window: Window, space: Shape) -> list[bool]:
    """For each axis, whether a tap may fall outside the input."""
    sides = zip(window.before, window.overhang(space), strict=True)
    return [not (dims.known_le(before, 0) and dims.known_le(after, 0)) for before, after in sides]


def coordinate(k: Writer, window: Window, axis: int, output: Int, tap: Int) -> Val:
    """Where in the input a tap of an output lies."""
    at = output * window.strides[axis] + tap * window.dilations[axis]
    return k.number(at - k.size(window.before[axis]))


@dataclass
class Sliding(CpuRoutine):
    """Operands: the input, a vector of padding, and for a convolution weights `[*kernel, group, channels]`.

    A group has as many outputs as inputs. A unit is a vector of whole groups along one row of the output.
    """

    window: Window
    combine: Combiner
    fuses_along = -1

    def write(self, k: Writer, kernel: Kernel) -> Work:
        writer = _SlidingWriter(k, self, kernel)
        *outer, columns, channels = writer.result.shape
        width, taps = k.machine.lanes(writer.x.dtype), math.prod(self.window.kernel) * writer.group
        vectors = dims.ceil_div(channels, width)
        for position, begin, end in k.runs([*outer, vectors]):
            with k.if_(begin.eq(0)):
                writer.prefetch_next_row(position)
            stop = (end * width).at_most(k.size(channels))
            for channel, lanes in k.sweep(begin * width, stop, width, whole=is_multiple(channels, width)):
                writer.write_row(position, channel, lanes)
        cycles = columns * (2 * taps + cycles_per_vector(writer.epilogue))
        operations = dims.product(writer.result.shape) * taps * (2 if writer.weights else 1)
        return Work(dims.product(outer) * vectors, cycles, operations)


class _SlidingWriter:
    def __init__(self, k: Writer, routine: Sliding, kernel: Kernel) -> None:
        self.k, self.window, self.combine = k, routine.window, routine.combine
        self.x, self.padding, *weights = kernel.operands
        self.weights = weights[0] if weights else None
        self.dtype = register_type(self.x.dtype if self.weights is None else _sum_type(self.x.dtype))
        self.group = nominal(self.weights.shape[-2]) if self.weights else 1
        self.result, self.epilogue = with_epilogue(kernel)
        self.padded = is_padded(self.window, self.x.shape[1:-1])

    def prefetch_next_row(self, position: Sequence[Int]) -> None:
        """Rows are read a vector of channels at a time, in strides that the hardware does not follow."""
        k, x = self.k, self.x
        stays_cached = dims.known_le(dims.product(x.shape) * x.dtype.itemsize, k.machine.l2_bytes)
        if self.window.rank != 2 or stays_cached:
            return
        image, row = position
        lowest = coordinate(k, self.window, 0, row, self.window.kernel[0] - 1)
        for formula, first, count in ((x, lowest + 1, self.window.strides[0]), (self.result, row, 1)):
            start, step = k.address(formula, [image, first]), CACHE_LINE // formula.dtype.itemsize
            for element in k.range(0, k.size(count * formula.strides[1]), step):
                (start + element).prefetch()

    def write_row(self, position: Sequence[Int], channel: Int, lanes: Lanes) -> None:
        k, window = self.k, self.window
        columns = k.size(self.result.shape[-2])
        if math.prod(window.kernel) > _MAX_UNROLLED_TAPS or self.group > 1:
            for column in k.range(0, columns, _COLUMNS_IN_BLOCK):
                self._write_block(position, column, channel, lanes)
            return

        taps = list(itertools.product(*map(range, window.kernel)))
        weights = {tap: self._weight(tap, channel, lanes) for tap in taps}
        rows = {tap[:-1]: self._input_row(position, tap[:-1], channel) for tap in taps if tap[-1] == 0}
        stride, dilation, before = window.strides[-1], window.dilations[-1], window.before[-1]
        size = self.x.shape[-2]

        def write_column(column: Int, *, checks: bool) -> None:
            partial = []
            for outer, (row, step) in rows.items():
                total = None
                for tap in range(window.kernel[-1]):
                    at = k.number(column * stride + tap * dilation - k.size(before))
                    pointer = row + at * step
                    if checks:
                        pointer = self._or_padding(at.is_index_below(k.size(size)), pointer)
                    value = decode(pointer.load(lanes), self.x.dtype)
                    total = self._include(total, value, weights[(*outer, tap)])
                assert total is not None
                partial.append(total)
            self._put(position, column, channel, lanes, reduce(ELEMENTWISE[self.combine], partial))

        if not self.padded[-1]:
            for column in k.range(columns):
                write_column(column, checks=False)
            return
        first = dims.clamp(dims.ceil_div(before, stride), 0, window.output[-1])
        reach = size + before - (window.kernel[-1] - 1) * dilation
        begin, end = k.size(first), k.size(dims.clamp(dims.ceil_div(reach, stride), first, window.output[-1]))
        for column in k.range(begin, end):
            write_column(column, checks=False)
        for edge in k.range(columns - (end - begin)):
            write_column((k.number(edge) < begin).select(edge, edge + (end - begin)), checks=True)

    def _input_row(self, position: Sequence[Int], taps: Sequence[Int], channel: Int) -> tuple[Pointer, Int]:
        """Its start, and the distance between its pixels. A row of padding is one vector, over and over."""
        k = self.k
        coordinates = [
            coordinate(k, self.window, axis, position[1 + axis], tap) for axis, tap in enumerate(taps)
        ]
        row, step = k.address(self.x, [position[0], *coordinates]) + channel, k.size(self.x.strides[-2])
        tests = [
            at.is_index_below(k.size(self.x.shape[1 + axis]))
            for axis, at in enumerate(coordinates)
            if self.padded[axis]
        ]
        if not tests:
            return row, step
        inside = reduce(Val.__and__, tests)
        return self._or_padding(inside, row), inside.select(step, 0)

    def _write_block(self, position: Sequence[Int], first: Int, channel: Int, lanes: Lanes) -> None:
        """For a large window, or for groups: each input vector and each weight serves several columns."""
        k, dtype, window = self.k, self.x.dtype, self.window
        start = k.number(identity_of(self.combine, dtype), self.dtype)
        totals = [k.variable(start, lanes=lanes.width) for _ in range(_COLUMNS_IN_BLOCK)]
        unrolled = window.kernel[-1] if window.kernel[-1] <= _MAX_UNROLLED_ROW else 1
        readers = defaultdict(list)  # by an input's distance from the first
        for column, tap in itertools.product(range(_COLUMNS_IN_BLOCK), range(unrolled)):
            readers[column * window.strides[-1] + tap * window.dilations[-1]].append((totals[column], tap))
        for outer in k.positions(window.kernel[:-1]):
            row, step = self._input_row(position, outer, channel)
            for first_tap in k.range(0, window.kernel[-1], unrolled):
                corner = coordinate(k, window, -1, first, first_tap)
                size = k.size(self.x.shape[-2])
                for is_inside in k.either((corner >= 0) & (corner + max(readers) < size)):
                    inputs = {}
                    for distance in sorted(readers):
                        pointer = row + corner * step + distance * step
                        if not is_inside:
                            pointer = self._or_padding((corner + distance).is_index_below(size), pointer)
                        inputs[pointer] = readers[distance]
                    taps = [[*outer, first_tap + n] for n in range(unrolled)]
                    self._include_row(inputs, taps, channel, lanes)
        block = k.stack(_COLUMNS_IN_BLOCK * lanes.width, start.dtype)
        for offset, total in enumerate(totals):
            (block + offset * lanes.width).store(total.value)
        for done in k.range(k.minimum(k.size(self.result.shape[-2]) - first, _COLUMNS_IN_BLOCK)):
            self._put(
                position, first + done, channel, lanes, (block + done * lanes.width).load(Lanes(lanes.width))
            )

    def _include_row(
        self,
        inputs: Mapping[Pointer, list[tuple[Variable, int]]],
        taps: list[list[Int]],
        channel: Int,
        lanes: Lanes,
    ) -> None:
        """`inputs` lists, for each pixel, the totals that it goes into and the tap that it is for each."""
        is_lone_group = self.group == lanes.width
        for member in (self.k.range if is_lone_group else range)(self.group):
            weights = [self._weight([*tap, member], channel, lanes) for tap in taps]
            for pointer, readers in inputs.items():
                value = decode(pointer[member] if is_lone_group else pointer.load(lanes), self.x.dtype)
                if isinstance(member, int) and self.group > 1:
                    value = value.shuffle(lane - lane % self.group + member for lane in range(lanes.width))
                for total, tap in readers:
                    total.value = self._include(total.value, value, weights[tap])

    def _or_padding(self, inside: Val, pointer: Pointer) -> Pointer:
        return self.k.pointer(
            inside.select(pointer.address, self.k.start_of(self.padding).address), pointer.dtype
        )

    def _weight(self, tap: Sequence[Int], channel: Int, lanes: Lanes) -> Val | None:
        if self.weights is None:
            return None
        raw = (self.k.address(self.weights, tap) + channel).load(lanes)
        return decode(raw, self.weights.dtype).to(self.dtype)

    def _include(self, total: Val | None, value: Val, weight: Val | None) -> Val:
        if weight is not None:
            value = value.to(self.dtype)
            return value * weight if total is None else value.fma(weight, total)
        return value if total is None else ELEMENTWISE[self.combine](total, value)

    def _put(self, position: Sequence[Int], column: Int, channel: Int, lanes: Lanes, value: Val) -> None:
        output = Output(self.k, self.result, self.epilogue, [*position, column, 0], self.result.rank - 1)
        output.put(channel, lanes, value)


def _sum_type(dtype: DType) -> DType:
    return DType.INT32 if dtype.is_integer and dtype.bits < 32 else dtype.wide


def row_of(s: Scheduler, fill: Formula, length: Dim) -> Formula:
    row = fill.viewed((1,)).broadcast((length,))
    return s.copy(row) if (array := row.array()) is None else Formula.constant(array.copy())


def slide(
    s: Scheduler,
    x: Formula,
    window: Window,
    combine: Combiner,
    weights: Formula | None = None,
    fill: Formula | None = None,
) -> Formula:
    """`x` and the result are channels-last."""
    fill = fill or Formula.filled((), identity_of(combine, x.dtype), x.dtype)
    padding = row_of(s, fill, s.target.machine.lanes())
    dtype = _sum_type(x.dtype) if weights else x.dtype.wide
    result = s.allocate(dtype, (x.shape[0], *window.output, x.shape[-1]))
    s.launch(Sliding(window, combine), [x, padding, *([weights] if weights else [])], result)
    return result
