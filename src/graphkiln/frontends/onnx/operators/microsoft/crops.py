"""CropAndResize, as tf2onnx writes it for TensorFlow's detectors."""

from __future__ import annotations

from typing import Literal

from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import require_rank, require_within


@microsoft("CropAndResize")
def crop_and_resize(
    g: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    crop_size: Value,
    *,
    mode: Literal["bilinear", "nearest", "BILINEAR", "NEAREST"] = "bilinear",
    extrapolation_value: float = 0.0,
) -> Value:
    """A box is `[top, left, bottom, right]`, from 0 at the first pixel to 1 at the last."""
    batch, _, height, width = require_rank(x, 4)
    count, _ = require_rank(rois, 2, "rois")
    rois = g.widen(g.with_shape(rois, (count, 4), "the sizes of rois and of a list of boxes"))
    images = g.with_shape(batch_indices, [count], "the lengths of batch_indices and rois")
    require_within(g, images, 0, batch - 1, "a batch index")
    sizes = g.sizes_in(g.with_shape(crop_size, [2], "the length of crop_size and 2"))
    rows, columns = (g.as_size(size, "crop_size") for size in sizes)
    down, down_inside = (v[:, :, None] for v in _samples(g, rois[:, 0], rois[:, 2], height, rows))
    across, across_inside = (v[:, None] for v in _samples(g, rois[:, 1], rois[:, 3], width, columns))
    pixels = g.move_axis(g.widen(x), 1, -1)

    def read(row: Value, column: Value) -> Value:
        return g.gather(pixels, 0, *(g.cast(at, DType.INT64) for at in (images[:, None, None], row, column)))

    def between(first: Value, second: Value, at: Value) -> Value:
        return first + (second - first) * g.cast(at - g.apply("floor", at), first.dtype)[..., None]

    if mode.lower() == "nearest":
        y = read(g.apply("floor", down + 0.5), g.apply("floor", across + 0.5))
    else:
        (top, bottom), (left, right) = ((g.apply("floor", at), g.apply("ceil", at)) for at in (down, across))
        upper, lower = (between(read(row, left), read(row, right), across) for row in (top, bottom))
        y = between(upper, lower, down)
    y = g.where((down_inside & across_inside)[..., None], y, extrapolation_value)
    return g.cast(g.move_axis(y, -1, 1), x.dtype)


def _samples(g: Builder, start: Value, end: Value, length: Dim, count: Dim) -> tuple[Value, Value]:
    """Where each box is sampled along one axis, and whether that is in the image. If not, it is at 0."""
    start, end, steps = start[:, None], end[:, None], g.iota(count)
    spacing = (end - start) * (length - 1) / dims.maximum(count - 1, 1)
    at = start * (length - 1) + g.cast(steps, start.dtype) * spacing
    # The last sample is not left to rounding, which could take it just past the edge.
    last = g.where(g.constant(count) > 1, end, (start + end) / 2) * (length - 1)
    at = g.where(steps < count - 1, at, last)
    inside = (at >= 0) & (at <= length - 1)
    return g.where(inside, at, 0), inside
