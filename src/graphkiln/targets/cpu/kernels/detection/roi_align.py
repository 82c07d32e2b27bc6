"""RoiAlign. The pixels and weights of each bin are listed once per box and axis, for all channels.

    for each box, axis and bin:  list the pixels that its samples touch, with their bilinear weights
    for each box, bin and vector of channels:
        result = sum over listed rows and columns of row's weight * column's weight * pixel

Mode `max` takes the largest of those terms in place of their sum.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir import Dim, DType, Node, dims
from graphkiln.ops.detection import BAD_BATCH_INDEX, BAD_BOX, MAX_SAMPLES, RoiAlign
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.emit.conversions import decode
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.kernels.convolution.sliding import channels_first, channels_last
from graphkiln.targets.cpu.kernels.formula_vectors import Output
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer, is_multiple

_COUNT, _HAS_ZERO, _PIXELS = range(3)  # the words that describe a bin along one axis


class _Listing(NamedTuple):
    """Where one bin's description goes, with room for this many pixels."""

    words: Pointer
    weights: Pointer
    room: Int


@dataclass
class RoiSamples(CpuRoutine):
    """Results: `[boxes, bins, words]` and weights `[boxes, bins, room]`; for one axis and then the other."""

    op: RoiAlign
    space: tuple[Dim, ...]

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (boxes,), (words, weights) = kernel.operands, kernel.results
        for (box,) in k.units(boxes.shape[:1]):
            for axis, bins in enumerate(self.op.bins):
                start, step = k.address(boxes, [box, axis])[0], k.address(boxes, [box, 2 + axis])[0] / bins
                if not self.op.samples:
                    k.fail_if(~(step <= MAX_SAMPLES), kernel.origin, BAD_BOX, box)
                count = self.op.samples or step.intrinsic("ceil").at_least(0).to(DType.INT64)
                for index in k.range(bins):
                    here = [box, axis * self.op.bins[0] + index]
                    listing = _Listing(
                        k.address(words, here), k.address(weights, here), k.size(weights.shape[-1])
                    )
                    first = start + k.number(index).to(step.dtype) * step
                    self._list(k, listing, first, step, k.number(count), self.space[axis])
        return Work(boxes.shape[0], 60 * sum(self.op.bins))

    def _list(self, k: Writer, listing: _Listing, first: Val, step: Val, count: Val, size: Dim) -> None:
        samples, last = count.to(step.dtype), k.number(k.size(size) - 1)
        listed, has_zero = k.variable(0), k.variable(count.eq(0))
        for sample in k.range(count):
            at = first + (k.number(sample).to(step.dtype) + 0.5) * step / samples
            is_inside = (at >= -1) & (at <= (last + 1).to(step.dtype)) & (last >= 0)
            has_zero.value |= ~is_inside
            with k.if_(is_inside & (listed.value + 2 <= listing.room)):
                at = at.at_least(0).at_most(last.to(step.dtype))
                low, part = at.to(DType.INT64).at_most(last), at - at.intrinsic("floor")
                for pixel, weight in ((low, 1 - part), ((low + 1).at_most(last), part)):
                    self._add(
                        k, listing, listed, pixel, weight / samples if self.op.mode == "avg" else weight
                    )
        listing.words[_COUNT], listing.words[_HAS_ZERO] = listed.value, has_zero.value.to(DType.INT64)

    def _add(self, k: Writer, listing: _Listing, listed: Variable, pixel: Val, weight: Val) -> None:
        """Neighbouring samples share pixels, and an average can add up their weights."""
        pixels, weights, place = listing.words + _PIXELS, listing.weights, k.variable(listed.value)
        pixels[place.value], weights[place.value] = pixel, 0
        for back in (1, 2) if self.op.mode == "avg" else ():
            earlier = (listed.value - back).at_least(0)
            place.value = pixels[earlier].eq(pixel).select(earlier, place.value)
        weights[place.value] += weight
        listed.value = listed.value.at_least(place.value + 1)


@dataclass
class RoiPooling(CpuRoutine):
    mode: str
    fuses_along = -1

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (x, images, *_), result = kernel.operands, kernel.results[0]
        boxes, rows, columns, channels = result.shape
        width = k.machine.lanes(result.dtype)
        vectors = next(n for n in (8, 4, 2, 1) if n == 1 or is_multiple(channels, n * width))
        for box, row in k.units([boxes, rows]):
            image, batch = k.address(images, [box])[0], k.size(x.shape[0])
            k.fail_if(~image.is_index_below(batch), kernel.origin, BAD_BATCH_INDEX, image, batch)
            for column in k.range(k.size(columns)):
                for channel in k.range(0, k.size(channels), vectors * width):
                    used = width if is_multiple(channels, width) else k.size(channels) - channel
                    starts = [channel + n * width for n in range(vectors)]
                    self._pool(k, kernel, image, [box, row, column], starts, k.first_lanes(used, width))
        return Work(boxes * rows, columns * dims.ceil_div(channels, width) * 20)

    def _pool(
        self, k: Writer, kernel: Kernel, image: Val, position: list[Int], channels: list[Int], lanes: Lanes
    ) -> None:
        (x, _, words, weights), (result, epilogue) = kernel.operands, with_epilogue(kernel)
        box, row, column = position
        bins = [box, row], [box, k.size(result.shape[1]) + column]
        (down, across), (row_weights, column_weights) = (
            [k.address(table, at) for at in bins] for table in (words, weights)
        )
        start = k.number(0, result.dtype)
        if self.mode == "max":
            start = (down[_HAS_ZERO] | across[_HAS_ZERO]).ne(0).select(start, -math.inf)
        totals = [k.variable(start, lanes=lanes.width) for _ in channels]
        for i in k.range(down[_COUNT]):
            for j in k.range(across[_COUNT]):
                pixel = k.address(x, [image, down[_PIXELS + i], across[_PIXELS + j]])
                weight = row_weights[i] * column_weights[j]
                for total, channel in zip(totals, channels, strict=True):
                    value = decode((pixel + channel).load(lanes), x.dtype)
                    if self.mode == "avg":
                        total.value = value.fma(weight, total.value)
                    else:
                        total.value = ELEMENTWISE["max"](total.value, value * weight)
        output = Output(k, result, epilogue, [*position, 0], 3)
        for total, channel in zip(totals, channels, strict=True):
            output.put(channel, lanes, total.value)


@lowers(RoiAlign)
def _lower_roi_align(s: Scheduler, node: Node) -> Formula:
    op, x = node.op, channels_last(s.contiguous(node.inputs[0], 1))
    boxes, images = s.store(node.inputs[1]), s.store(node.inputs[2])
    # Adaptive samples are at least half a pixel apart, so only so many can be inside the image.
    room = 2 * op.samples or 4 * dims.maximum(*x.shape[1:3]) + 12
    bins = (boxes.shape[0], sum(op.bins))
    tables = s.allocate(DType.INT64, (*bins, _PIXELS + room)), s.allocate(boxes.dtype, (*bins, room))
    s.launch(RoiSamples(op, x.shape[1:3]), [boxes], *tables)
    result = s.allocate(boxes.dtype, (boxes.shape[0], *op.bins, x.shape[-1]))
    s.launch(RoiPooling(op.mode), [x, images, *tables], result)
    return channels_first(result).cast(x.dtype)
