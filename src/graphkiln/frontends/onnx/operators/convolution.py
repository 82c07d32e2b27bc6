"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Dim, Value
from graphkiln.ops import Builder, Conv, ConvTranspose
from graphkiln.ops.lowerings.open_kernels import convolved, convolved_transposed, is_open
from graphkiln.ops.lowerings.operands import (
    group_size,
    is_given,
    per_channel,
    require_positive,
    require_rank,
    spatial_shape,
)
from graphkiln.ops.shape_rules import common_dtype, with_item


def fit_weights(
    g: Builder, x: Value, weights: Value, group: int, geometry: Geometry, *, may_be_open: bool = False
) -> tuple[Value, Geometry]:
    """The weights, with a constant kernel unless it may be open, and the geometry that goes with them."""
    rank = len(spatial_shape(x))
    leading, depth, *kernel = require_rank(weights, x.rank, "the weights")
    require_positive(group=group)
    leading = group_size(g, leading, group) * group
    if may_be_open and not geometry.kernel_shape and is_open(weights):
        for size in kernel:
            g.require(1, "<=", size, "the kernel has a size of {}", size)
        sizes: Any = tuple(kernel)
        geometry = replace(replace(geometry, kernel_shape=[1] * rank).completed(rank), kernel_shape=sizes)
        return g.with_shape(weights, (leading, depth, *kernel)), geometry
    kernel_shape = geometry.kernel_shape or [g.assume(size) for size in kernel]
    geometry = replace(geometry, kernel_shape=kernel_shape).completed(rank)
    shape = (leading, depth, *geometry.kernel_shape)
    return g.with_shape(weights, shape, "the sizes of the weights and kernel_shape"), geometry


def with_channels(g: Builder, x: Value, channels: Dim) -> Value:
    return g.with_shape(x, with_item(x.shape, 1, channels), "the channels of the input and the weights")


def add_bias(g: Builder, y: Value, bias: Value | None) -> Value:
    return y + per_channel(g, bias, y, "the bias") if is_given(bias) else y


@importer("Conv")
@takes_geometry
def conv(
    g: Builder, x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, geometry: Geometry
) -> Value:
    dtype = common_dtype(x.tensor, weights.tensor)
    weights, geometry = fit_weights(g, x, weights, group, geometry, may_be_open=True)
    window, x = geometry.sliding(g, x.shape[2:]).cropped(g, x)
    y = convolved(g, Conv(window, group, dtype.wide), with_channels(g, x, weights.shape[1] * group), weights)
    return g.cast(add_bias(g, y, bias), dtype)


@importer("ConvTranspose")
@takes_geometry
def conv_transpose(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    geometry: Geometry,
) -> Value:
    weights, geometry = fit_weights(g, x, weights, group, geometry, may_be_open=True)
    window = geometry.spreading(g, x.shape[2:], output_padding, output_shape)
    x = with_channels(g, x, weights.shape[0])
    return add_bias(g, convolved_transposed(g, ConvTranspose(window, group), x, weights), bias)
