"""Operators that ONNX Runtime had before ONNX did, or that differ little from ONNX's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphkiln.frontends.onnx.operators.constants import range_, triangle
from graphkiln.frontends.onnx.operators.convolution import conv_transpose
from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.operators.indexing import gather_nd
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.frontends.onnx.operators.padding import pad
from graphkiln.frontends.onnx.operators.shapes import unsqueeze
from graphkiln.frontends.onnx.operators.unique import unique
from graphkiln.frontends.onnx.sizes import scalar
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import is_given, require_positive, require_rank
from graphkiln.ops.shape_rules import normal_axis

microsoft("GatherND")(gather_nd)
microsoft("Pad")(pad)
microsoft("Trilu")(triangle)


@microsoft("ExpandDims")
def expand_dims(g: Builder, x: Value, axis: Value) -> Value:
    return unsqueeze(g, x, scalar(g, axis))


@microsoft("Range")
def range_with_default_step(g: Builder, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return range_(g, start, limit, delta or g.constant(1, start.dtype))


@microsoft("Unique")
def unique_in_order(g: Builder, x: Value) -> list[Value]:
    require_rank(x, 1)
    values, _, groups, counts = unique(g, x, sorted=0)
    return [values, groups, counts]


@microsoft("MatMulInteger16")
def matmul_of_16_bits(g: Builder, a: Value, b: Value) -> Value:
    is_unsigned = a.dtype is b.dtype is DType.UINT16
    return g.matmul(a, b, DType.UINT32 if is_unsigned else DType.INT32)


@microsoft("ConvTransposeWithDynamicPads")
@takes_geometry
def conv_transpose_with_pads(
    g: Builder,
    x: Value,
    weights: Value,
    amounts: Value | None = None,
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    geometry: Geometry,
) -> Value:
    if is_given(amounts):
        geometry = replace(geometry, pads=g.integers_in(amounts))
    return conv_transpose(g, x, weights, bias, group=group, output_padding=output_padding, **vars(geometry))


@microsoft("UnfoldTensor")
def unfold(g: Builder, x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    """Windows along one axis, whose elements make a new last axis."""
    require_positive(size=size, step=step)
    axis = normal_axis(dim, x.rank)
    length = x.shape[axis]
    g.require(size, "<=", length, "a window of {} does not fit an axis of {}", size, length)
    starts = g.iota((length - size) // step + 1) * step
    return g.move_axis(g.gather(x, axis, starts[:, None] + g.iota(size)), axis + 1, -1)
