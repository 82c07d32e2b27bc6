"""Operators that read an image at positions that are data."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.convolution import add_bias, fit_weights, with_channels
from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import (
    as_float,
    require_positive,
    require_rank,
    spatial_shape,
    transposed,
    zero,
)
from graphkiln.ops.lowerings.positions import tap_positions
from graphkiln.ops.lowerings.resize import RADIUS, cubic_weight

Padding: TypeAlias = Literal["zeros", "border", "reflection"]

_CUBIC_COEFFICIENT = -0.75
MAX_CORNERS = 256  # the code for a sample has a term for each pixel that it reads


class Tap(NamedTuple):
    pixel: Value
    weight: Value
    inside: Value


def _taps(g: Builder, at: Value, size: Dim, radius: int, padding: Padding, align_corners: int) -> list[Tap]:
    """The pixels along one axis that make up the sample at each position."""
    if padding == "reflection":
        period = dims.maximum(2 * (size - 1) if align_corners else 2 * size, 1)
        at = at % period
    else:
        at = g.clip(at, -3, size + 2)  # from here on every tap is outside
    base = g.apply("floor" if radius else "round", at)
    taps = []
    for offset in range(1 - radius, radius + 1) if radius else [0]:
        index, distance = g.cast(base, DType.INT64) + offset, g.apply("abs", at - base - offset)
        if padding == "reflection":
            index = index % period
            index = g.apply("min", index, period - (not align_corners) - index)
        weight = cubic_weight(g, distance, _CUBIC_COEFFICIENT) if radius == 2 else 1 - distance
        taps.append(Tap(g.clip(index, 0, size - 1), weight, (index >= 0) & (index < size)))
    return taps


def _interpolate(
    g: Builder, x: Value, positions: Sequence[Value], radius: int, padding: Padding, align_corners: int = 0
) -> Value:
    """`[batch, *space, channels]`, sampled at a `[batch, ...]` of positions for each spatial axis."""
    if (corners := (2 * radius) ** len(positions)) > MAX_CORNERS:
        raise ModelError(f"a sample would read {corners} pixels, over the limit of {MAX_CORNERS}")
    axes = [
        _taps(g, at, size, radius, padding, align_corners)
        for at, size in zip(positions, x.shape[1:], strict=False)
    ]
    images, terms = g.positions(positions[0].shape, 0), []
    for corner in itertools.product(*axes):
        indices, weights, insides = zip(*corner, strict=True)
        term = g.gather(x, 0, images, *indices)
        if radius:
            term = as_float(g, term)
            term = term * g.cast(reduce(operator.mul, weights), term.dtype)[..., None]
        if padding == "zeros":
            term = g.where(reduce(operator.and_, insides)[..., None], term, zero(g, term.dtype))
        terms.append(term)
    return reduce(operator.add, terms)


@importer("GridSample")
@importer("GridSample", domain="com.microsoft")
def grid_sample(
    g: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Value:
    space = spatial_shape(x)
    output = require_rank(grid, x.rank, "the grid")[1:-1]
    grid = g.widen(
        g.with_shape(grid, (x.shape[0], *output, len(space)), "the sizes of the grid and the input")
    )
    positions = []
    for axis, size in enumerate(space):
        shifted = grid[..., -1 - axis] + 1
        positions.append(shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2)
    radius = RADIUS[mode.removeprefix("bi")]
    y = _interpolate(g, g.move_axis(x, 1, -1), positions, radius, padding_mode, align_corners)
    return g.cast(g.move_axis(y, -1, 1), x.dtype)


@importer("AffineGrid")
def affine_grid(g: Builder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    batch, _, *space = (g.as_size(dim) for dim in g.sizes_in(size))
    rank = len(space)
    matrices = g.widen(g.with_shape(theta, (batch, rank, rank + 1), "the sizes of theta and those in size"))
    matrices = g.unsqueeze(matrices, range(1, rank + 1))
    grid = matrices[..., rank]
    for axis, length in enumerate(space):
        steps = g.cast(g.positions((*space, 1), axis), matrices.dtype) * 2
        at = (steps / dims.maximum(length - 1, 1) if align_corners else (steps + 1) / length) - 1
        grid = grid + at * matrices[..., rank - 1 - axis]
    return g.cast(grid, theta.dtype)


@importer("DeformConv")
@takes_geometry
def deformable_conv(
    g: Builder,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    geometry: Geometry,
) -> Value:
    """Samples what each tap meets, and then multiplies by the weights as matrices."""
    weights, geometry = fit_weights(g, x, weights, group, geometry)
    (batch, _, *space), (outputs, depth, *_) = x.shape, weights.shape
    window, channels = geometry.sliding(g, tuple(space)), depth * group
    require_positive(offset_group=offset_group)
    images, taps, area = batch * offset_group, math.prod(window.kernel), dims.product(window.output)

    def by_image(tensor: Value, count: int, what: str) -> Value:
        """`[images, *kernel, *output, count]`."""
        shape = (batch, offset_group * taps * count, *window.output)
        tensor = g.with_shape(g.widen(tensor), shape, f"the sizes of {what} and those that the window gives")
        split = g.reshape(tensor, (images, *window.kernel, count, *window.output))
        return g.move_axis(split, 1 + window.rank, -1)

    offsets = by_image(offsets, window.rank, "the offsets")
    positions = [
        offsets[..., axis] + g.cast(at, offsets.dtype) for axis, at in enumerate(tap_positions(g, window))
    ]
    split = g.reshape(with_channels(g, x, channels), (images, channels // offset_group, *space))
    met = _interpolate(g, g.move_axis(split, 1, -1), positions, RADIUS["linear"], "zeros")
    if mask is not None:
        met = met * by_image(mask, 1, "the mask")

    met = g.reshape(met, (batch, offset_group, taps, area, channels // offset_group))
    met = g.reshape(g.transpose(met, (0, 3, 1, 4, 2)), (batch, area, group, depth * taps))
    matrices = transposed(g, g.reshape(weights, (group, outputs // group, depth * taps)))
    y = transposed(g, g.matmul(g.move_axis(met, 2, 1), matrices, met.dtype))
    return g.cast(add_bias(g, g.reshape(y, (batch, outputs, *window.output)), bias), x.dtype)
