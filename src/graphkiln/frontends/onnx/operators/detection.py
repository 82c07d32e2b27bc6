"""Pooling regions of interest, and choosing among boxes."""

from __future__ import annotations

import math
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.operands import is_given, require_rank
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import scalar
from graphkiln.ir import DType, Symbol, Value
from graphkiln.ops import Builder, NonMaxSuppression, RoiAlign
from graphkiln.ops.detection import MAX_SAMPLES


@importer("RoiAlign")
def roi_align(
    g: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    node: NodeInfo,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    half_pixel = (
        coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else node.opset >= 16
    )
    if min(output_height, output_width) < 1:
        raise ModelError("output_height and output_width must be positive")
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
    op = RoiAlign(mode, (output_height, output_width), max(sampling_ratio, 0))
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
