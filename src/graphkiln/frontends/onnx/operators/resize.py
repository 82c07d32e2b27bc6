"""Resize and Upsample."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.resize import resize

OldMode: TypeAlias = Literal["nearest", "linear", "bilinear", "cubic"]

importer("Resize", since=11)(resize)


@importer("Resize", since=10)
@importer("Upsample", since=9)
def upsample(g: Builder, x: Value, scales: Value, *, mode: OldMode = "nearest") -> Value:
    old_resize = partial(resize, coordinate_transformation_mode="asymmetric", nearest_mode="")
    return old_resize(g, x, scales=scales, mode="linear" if mode == "bilinear" else mode)


@importer("Upsample")
def upsample_by_attributes(
    g: Builder,
    x: Value,
    *,
    mode: OldMode = "nearest",
    scales: Sequence[float] = (),
    height_scale: float = 1.0,
    width_scale: float = 1.0,
) -> Value:
    return upsample(g, x, g.constant(scales or (1, 1, height_scale, width_scale), DType.FLOAT32), mode=mode)
