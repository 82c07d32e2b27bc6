"""Pooling regions of interest, and choosing among boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import one_size, scalar, settled
from graphkiln.ir import DType, Symbol, Value
from graphkiln.ops import Builder, NonMaxSuppression, RoiAlign
from graphkiln.ops.detection import MAX_SAMPLES
from graphkiln.ops.lowerings.operands import is_given, require_positive, require_rank, require_within


@importer("RoiAlign")
def roi_align(
    g: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    node: NodeInfo,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max", "AVG", "MAX", "Avg", "Max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    half_pixel = (coordinate_transformation_mode or default) == "half_pixel"
    require_positive(output_height=output_height, output_width=output_width)
    if sampling_ratio > MAX_SAMPLES:
        raise ModelError(f"sampling_ratio is {sampling_ratio}, but the limit is {MAX_SAMPLES}")
    require_rank(x, 4)
    count, _ = require_rank(rois, 2, "rois")
    rois = g.with_shape(rois, (count, 4), "the sizes of rois and of a list of boxes")
    images = g.with_shape(batch_indices, [count], "the lengths of batch_indices and rois")

    corners = g.cast(rois, x.dtype.wide) * spatial_scale
    if half_pixel:
        corners = corners - 0.5
    start, end = corners[:, 1::-1], corners[:, :1:-1]  # as (y, x)
    extent = end - start if half_pixel else g.apply("max", end - start, 1)
    # Old exporters write a sampling_ratio of -1 for the adaptive grid.
    op = RoiAlign(
        "max" if mode.lower() == "max" else "avg", (output_height, output_width), max(sampling_ratio, 0)
    )
    return g.emit(op, x, g.concat([start, extent], 1), g.cast(images, DType.INT64))


@importer("NonMaxSuppression")
def non_max_suppression(
    g: Builder,
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Value:
    def setting(x: Value | None, default: float, dtype: DType) -> Value:
        return g.cast(scalar(g, x), dtype) if is_given(x) else g.constant(default, dtype)

    batch, count, _ = require_rank(boxes, 3, "boxes")
    what = "the sizes of the boxes and the scores"
    scores = g.with_shape(scores, (batch, require_rank(scores, 3, "scores")[1], count), what)
    boxes = g.cast(g.with_shape(boxes, (batch, count, 4), what), DType.FLOAT32)
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        corners = [first - second / 2, first + second / 2]
    else:
        corners = [g.apply("min", first, second), g.apply("max", first, second)]
    return g.emit(
        NonMaxSuppression(Symbol("selected", late=True)),
        g.concat(corners, 2),
        g.cast(scores, DType.FLOAT32),
        setting(max_output_boxes_per_class, 0, DType.INT64),
        setting(iou_threshold, 0, DType.FLOAT32),
        setting(score_threshold, math.nan, DType.FLOAT32),
    )


@importer("MaxRoiPool")
def max_roi_pool(
    g: Builder, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    """Every bin reads as many pixels as the largest has, repeating its last one to make up the number."""
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ModelError("pooled_shape must be two positive sizes")
    batch, _, *space = require_rank(x, 4)
    count, _ = require_rank(rois, 2, "rois")
    rois = g.widen(g.with_shape(rois, (count, 5), "the sizes of rois and of a list of regions"))
    images, scaled = g.cast(rois[:, 0], DType.INT64), rois * spatial_scale
    require_within(g, images, 0, batch - 1, "a batch index")
    corners = g.apply("sign", scaled) * g.apply("floor", g.apply("abs", scaled) + 0.5)

    shape, indices, empty = (count, *pooled_shape, 1, 1), [], []
    for axis, (bins, size) in enumerate(zip(pooled_shape, space, strict=True)):
        start, end = (corners[:, column - axis, None, None, None, None] for column in (2, 4))
        step = g.apply("max", end - start + 1, 1) / bins
        at = g.cast(g.positions(shape, 1 + axis), rois.dtype)
        edges = g.apply("floor", at * step), g.apply("ceil", (at + 1) * step)
        low, high = (g.clip(g.cast(start + edge, DType.INT64), 0, size) for edge in edges)
        taps = settled(g, one_size(g, g.apply("max", g.reduce("max", high - low, range(5)), 0)))
        offsets = g.positions((1, 1, 1, taps, taps), 3 + axis)
        indices.append(g.clip(low + offsets, 0, g.apply("max", high - 1, 0)))
        empty.append(high <= low)
    met = g.gather(g.move_axis(x, 1, -1), 0, images[:, None, None, None, None], *indices)
    y = g.where((empty[0] | empty[1])[..., None], 0, g.reduce("max", met, [3, 4]))
    return g.move_axis(g.squeeze(y, [3, 4]), -1, 1)
