"""RoiAlign. A program pools some bins of one box, over some channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir import Dim, DType, Node, dims
from graphkiln.ops import RoiAlign
from graphkiln.ops.detection import BAD_BATCH_INDEX, BAD_BOX, MAX_SAMPLES
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.targets.gpu import functions
from graphkiln.targets.gpu.conversions import literal, register
from graphkiln.targets.gpu.policy import GpuRoutine, Tiling, lowers
from graphkiln.targets.gpu.tile import Side, Tile, report
from graphkiln.targets.gpu.writer import Writer

_BINS, _CHANNELS = 64, 32


class _Sample(NamedTuple):
    """Along one axis, with a value for each bin."""

    is_inside: str
    corners: list[tuple[str, str]]  # a pixel and its weight


class _Axis:
    """The samples along the height or the width of a box."""

    def __init__(self, k: Writer, op: RoiAlign, dtype: DType, edge: str, extent: str, bins: int) -> None:
        self.k, self._dtype, self._edge, self._samples = k, dtype, edge, op.samples
        self._step = functions.apply(k, "div", dtype, extent, literal(bins, dtype))
        self.is_bad = k.let("is_bad", f"({self._step} <= {MAX_SAMPLES}) == 0")
        adaptive = f"tl.where({self.is_bad}, 0.0, tl.maximum(tl.ceil({self._step}), 0.0))"
        self.count = k.let("samples", literal(op.samples, dtype) if op.samples else adaptive)

    @contextmanager
    def samples(self, bins: str, pixels: Dim) -> Iterator[_Sample]:
        k, step, real = self.k, self._step, register(self._dtype)
        size = k.size(pixels, "pixels")
        start = k.let("start", f"{self._edge} + tl.cast({bins}, {real}) * {step}")
        first, trips = literal(0, self._dtype, (_BINS,)), k.size(self._samples)
        if not self._samples:  # they are over half a pixel apart, so only so many can be inside the image
            skipped = k.let("skipped", f"tl.floor((-1.0 - {start}) * {self.count} / {step}) - 2.0")
            first = k.let("first", f"tl.where({skipped} > 0, {skipped}, 0.0)")
            trips = k.let("trips", f"tl.minimum({k.index(self.count)}, 2 * {size} + 8)")
        with k.loop("trip", trips) as trip:
            number = k.let("sample", f"tl.cast({trip}, {real}) + {first}")
            offset = functions.apply(k, "div", self._dtype, f"(({number} + 0.5) * {step})", self.count)
            at = k.let("at", f"{start} + {offset}")
            is_inside = k.let("inside", f"({at} >= -1) & ({at} <= {size}) & ({number} < {self.count})")
            at = k.let("at", f"tl.where({is_inside}, tl.maximum(tl.minimum({at}, {size} - 1), 0.0), 0.0)")
            low, part = k.let("low", k.index(at)), k.let("part", f"{at} - tl.floor({at})")
            high = k.let("high", f"tl.minimum({low} + 1, {size} - 1)")
            yield _Sample(f"{is_inside} & ({low} < {size})", [(low, f"(1.0 - {part})"), (high, part)])


@dataclass
class RegionPooling(GpuRoutine):
    """The image and the result are channels-last."""

    op: RoiAlign
    fuses_along = -1

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        (x, boxes, images), op = kernel.operands, self.op
        batch, height, width, depth = x.shape
        dtype, is_mean = boxes.dtype, op.mode == "avg"
        combine = "add" if is_mean else "max"
        blocks = dims.ceil_div(math.prod(op.bins), _BINS), dims.ceil_div(depth, _CHANNELS)
        with k.programs(boxes.shape[0], *blocks) as (box, bin_block, channel_block):

            def scalar(vector: Formula) -> str:
                return Tile(k, leading=[box]).value(vector)

            image = scalar(images)
            top, left, *extents = (scalar(boxes.narrowed(1, field, 1)) for field in range(4))
            down, across = (_Axis(k, op, dtype, *x) for x in zip((top, left), extents, op.bins, strict=True))
            is_known = k.let("is_known", f"({image} >= 0) & ({image} < {k.size(batch)})")
            report(k, kernel.origin, BAD_BATCH_INDEX, f"{is_known} == 0", image, k.size(batch))
            if not op.samples:
                report(k, kernel.origin, BAD_BOX, f"{down.is_bad} | {across.is_bad}", k.index(box))

            bins = Side.block(k, "bin", 1, op.bins, bin_block, _BINS)
            channels = Side.block(k, "channel", 3, [depth], channel_block, _CHANNELS)
            row, column = (f"{at} + tl.full(({_BINS},), 0, tl.int32)" for at in bins.coordinates)
            pooled = k.variable("pooled", literal(0 if is_mean else -math.inf, dtype, (_BINS, _CHANNELS)))
            met = k.variable("met", literal(0, DType.INT64, (_BINS,)))
            with down.samples(row, height) as y, across.samples(column, width) as z:
                is_inside = k.let("inside", f"{bins.mask} & {y.is_inside} & {z.is_inside}")
                k.line(f"{met} += {is_inside}.to(tl.int64)")
                for (i, weight_i), (j, weight_j) in itertools.product(y.corners, z.corners):
                    pixels = Tile(k, Side(1, _BINS, (i, j), is_inside), channels, leading=[image])
                    values = pixels.only_if(is_known).filled(x, 0)
                    corner = f"{values} * {weight_i}[:, None] * {weight_j}[:, None]"
                    if not is_mean:
                        corner = f'tl.where({is_inside}[:, None], {corner}, float("-inf"))'
                    combined = functions.apply(k, combine, dtype, pooled, k.let("corner", corner))
                    k.line(f"{pooled} = {combined}")
            count = k.let("count", f"tl.maximum({down.count} * {across.count}, 1.0)")
            if is_mean:
                result = functions.apply(k, "div", dtype, pooled, count)
            else:  # samples outside the image count as 0
                floored = functions.apply(k, "max", dtype, pooled, literal(0, dtype))
                result = k.let("result", f"tl.where(({met} < {count})[:, None], {floored}, {pooled})")
            destination, epilogue = with_epilogue(kernel)
            Tile(k, bins, channels, leading=[box]).store(destination, epilogue, result)


@lowers(RoiAlign)
def _lower_roi_align(s: Scheduler, node: Node) -> Formula:
    x, boxes, images = node.inputs
    operands = s.contiguous(x, 1).transposed((0, 2, 3, 1)), s.store(boxes), s.store(images)
    result = s.allocate(x.dtype, (boxes.shape[0], *node.op.bins, x.shape[1]))
    s.launch(RegionPooling(node.op), operands, result)
    return result.transposed((0, 3, 1, 2))
