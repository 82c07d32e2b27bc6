"""Pools."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.operators.ordering import is_extreme
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import usually
from graphkiln.ir import Dim, Shape, Value, dims
from graphkiln.ops import Builder, Pool, Window
from graphkiln.ops.lowerings.operands import require_positive, spatial_shape
from graphkiln.ops.lowerings.positions import all_inside, flat_position, tap_positions

MAX_TAPS = 1 << 20
_VAST_TAPS = 1 << 12  # exporters write a window larger than this to mean the whole map


def _trimmed(window: Window, space: Shape) -> Window:
    """Without the last taps, where they lie past the end of the input in every window."""
    fields = zip(window.kernel, window.dilations, window.before, space, strict=True)
    kernel = tuple(
        min(taps, max(dims.bounds(dims.ceil_div(before + size, dilation))[1], 1))
        for taps, dilation, before, size in fields
    )
    if math.prod(kernel) > MAX_TAPS:
        raise ModelError(f"a window of {list(kernel)} is over the limit of {MAX_TAPS} elements")
    return replace(window, kernel=kernel)


def pool(g: Builder, combine: Literal["add", "max"], x: Value, window: Window) -> Value:
    if _covers_whole_map(g, window, x.shape[2:]):
        return g.reduce(combine, x, _spatial_axes(x))
    return g.emit(Pool(combine, _trimmed(window, x.shape[2:])), x)


def _covers_whole_map(g: Builder, window: Window, space: Shape) -> bool:
    """Whether there is a lone window, which meets every element."""
    at_most = partial(usually, g) if math.prod(window.kernel) > _VAST_TAPS else dims.known_le
    fields = zip(window.kernel, window.dilations, window.before, window.output, space, strict=True)
    return all(
        dilation == 1
        and dims.known_le(0, before)
        and at_most(before + size, taps)
        and at_most(1, count)
        and at_most(count, 1)
        for taps, dilation, before, count, size in fields
    )


def _spatial_axes(x: Value) -> range:
    return range(2, 2 + len(spatial_shape(x)))


@importer("MaxPool")
@takes_geometry
def max_pool(
    g: Builder, x: Value, *, node: NodeInfo, ceil_mode: int = 0, storage_order: int = 0, geometry: Geometry
) -> list[Value]:
    window = geometry.completed(len(spatial_shape(x))).sliding(g, x.shape[2:], ceil_mode)
    y = pool(g, "max", x, window)
    return [y, _indices_of_maxima(g, x, y, window, storage_order)] if any(node.outputs[1:]) else [y]


def _indices_of_maxima(g: Builder, x: Value, y: Value, window: Window, column_major: int) -> Value:
    """Where in the flattened `x` each window first meets its maximum."""
    space, taps = x.shape[2:], _spatial_axes(x)
    window = _trimmed(replace(window, output=y.shape[2:]), space)
    area, positions = dims.product(space), tap_positions(g, window)
    met = g.gather(x, 2, *(g.clip(at, 0, size - 1) for at, size in zip(positions, space, strict=True)))
    found = is_extreme(g, met, g.unsqueeze(y, taps)) & all_inside(positions, space)
    first = g.squeeze(g.reduce("min", g.where(found, flat_position(positions, space), area), taps), taps)
    if column_major:
        place = [first / dims.product(space[axis + 1 :]) % size for axis, size in enumerate(space)]
        first = flat_position(place[::-1], space[::-1])
    return (g.positions(y.shape, 0) * x.shape[1] + g.positions(y.shape, 1)) * area + first


@importer("AveragePool")
@takes_geometry
def average_pool(
    g: Builder, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, geometry: Geometry
) -> Value:
    geometry, space = geometry.completed(len(spatial_shape(x))), x.shape[2:]
    window = geometry.sliding(g, space, ceil_mode)
    sums = pool(g, "add", g.widen(x), window)
    window = replace(window, output=sums.shape[2:])
    divisor = g.constant(1, sums.dtype)
    for axis, size in enumerate(space):
        before, after = geometry.padding(axis, size) if count_include_pad else (0, 0)
        divisor = divisor * g.cast(_taps_between(g, window, axis, -before, size + after), sums.dtype)
    return g.cast(sums / divisor, x.dtype)


def _taps_between(g: Builder, window: Window, axis: int, low: Dim, high: Dim) -> Value:
    """How many taps of each window lie in `low:high` along one axis."""
    reach = window.overhang((high,) * window.rank)[axis]
    if dims.known_le(low, -window.before[axis]) and dims.known_le(reach, 0):
        return g.constant(window.kernel[axis])
    dilation = window.dilations[axis]
    starts = g.positions(window.output, axis) * window.strides[axis] - window.before[axis]
    below_high, below_low = (
        g.clip((bound + dilation - 1 - starts) / dilation, 0, window.kernel[axis]) for bound in (high, low)
    )
    return below_high - below_low


def _p_norm(g: Builder, x: Value, p: float, add_up: Callable[[Value], Value]) -> Value:
    require_positive(p=p)
    wide = g.widen(x)
    if p == 2:
        return g.cast(g.apply("sqrt", add_up(wide * wide)), x.dtype)
    return g.cast(g.apply("pow", add_up(g.apply("pow", g.apply("abs", wide), p)), 1 / p), x.dtype)


@importer("LpPool")
@takes_geometry
def lp_pool(g: Builder, x: Value, *, p: float = 2, ceil_mode: int = 0, geometry: Geometry) -> Value:
    window = geometry.completed(len(spatial_shape(x))).sliding(g, x.shape[2:], ceil_mode)
    return _p_norm(g, x, p, lambda powers: pool(g, "add", powers, window))


@importer("GlobalLpPool")
def global_lp_pool(g: Builder, x: Value, *, p: float = 2) -> Value:
    return _p_norm(g, x, p, lambda powers: g.reduce("add", powers, _spatial_axes(x)))


@importer("GlobalAveragePool")
def global_average_pool(g: Builder, x: Value) -> Value:
    return g.mean(x, _spatial_axes(x))


@importer("GlobalMaxPool")
def global_max_pool(g: Builder, x: Value) -> Value:
    return g.reduce("max", x, _spatial_axes(x))
