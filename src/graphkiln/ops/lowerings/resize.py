"""Resizing. Along each axis that changes, the result is a weighted sum of gathers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops.assembly import Concat
from graphkiln.ops.builder import Builder
from graphkiln.ops.lowerings.operands import along_channels, as_float, distinct_axes, is_constant, is_given

Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transform: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip

RADIUS = {"nearest": 0, "linear": 1, "cubic": 2}  # how many pixels to each side a sample reads
_EXACT_DENOMINATOR = 1 << 10  # a scale that is a multiple of 1 / this gives a size by integer arithmetic


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis. Its scale is `to / of`, kept apart so that exact positions stay exact."""

    axis: int
    size: Dim
    to: Value
    of: Value
    crop: tuple[Value, Value] | None = None
    from_scale: bool = False

    def changes_nothing(self, length: Dim) -> bool:
        is_whole = not self.crop or (is_constant(self.crop[0], 0) and is_constant(self.crop[1], 1))
        return self.size == length and is_whole and (not self.from_scale or is_constant(self.to, 1))


def cubic_weight(g: Builder, distance: Value, a: float) -> Value:
    """Keys' kernel, for a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return g.where(distance <= 1, near, g.where(distance < 2, far, 0))


def _round_to(g: Builder, x: Value, dtype: DType) -> Value:
    """An interpolated value, back in the type of the image."""
    return g.cast(g.clip(g.apply("round", x), *dtype.extremes) if dtype.is_integer else x, dtype)


def _real(g: Builder, dim: Dim) -> Value:
    return g.operand(dim, DType.FLOAT64)


def _elements(g: Builder, vector: Value, count: int, what: str) -> list[Value]:
    """As float64 scalars. Constants that were joined to computed values are still seen as constants."""
    vector = g.with_shape(
        g.flatten(vector), [count], f"the length of {what} and the one that the axes call for"
    )
    if isinstance(vector.producer.op, Concat):
        return [
            x for part in vector.producer.inputs for x in _elements(g, part, g.assume(part.shape[0]), what)
        ]
    return [g.cast(vector[index], DType.FLOAT64) for index in range(count)]


def _floor_size(g: Builder, x: Value) -> Dim:
    (size,) = g.sizes_in(g.cast(g.apply("floor", x), DType.INT64))
    return g.as_size(size, "the size of the output")


def _by_scale(g: Builder, x: Value, axis: int, scale: Value) -> Stretch:
    (positive,) = g.sizes_in(scale > 0)
    g.require(positive, "==", 1, "the scale of axis {} must be positive", axis)
    if scale.data is not None and (steps := scale.data.item() * _EXACT_DENOMINATOR).is_integer():
        size = x.shape[axis] * int(steps) // _EXACT_DENOMINATOR
    else:  # in float32, as scales are, so that 10 * 0.7 is 7
        size = _floor_size(g, g.cast(scale * x.shape[axis], DType.FLOAT32))
    return Stretch(axis, size, scale, _real(g, 1), from_scale=True)


def _by_sizes(g: Builder, x: Value, axes: Sequence[int], sizes: Value, policy: str) -> list[Stretch]:
    sizes = g.with_shape(g.flatten(sizes), [len(axes)], "the length of sizes and the number of axes")
    stretches = [
        Stretch(axis, g.as_size(size, "the size of the output"), _real(g, size), _real(g, x.shape[axis]))
        for axis, size in zip(axes, g.sizes_in(sizes), strict=True)
    ]
    if policy == "stretch":
        return stretches
    choose = partial(g.apply, "min" if policy == "not_larger" else "max")
    scale = reduce(choose, (s.to / s.of for s in stretches))
    return [Stretch(s.axis, _floor_size(g, scale * s.of + 0.5), scale, _real(g, 1)) for s in stretches]


def _cropped(g: Builder, stretches: Sequence[Stretch], roi: Value | None) -> list[Stretch]:
    count = len(stretches)
    if not is_given(roi):
        roi = g.constant([0] * count + [1] * count, DType.FLOAT32)
    ends = _elements(g, roi, 2 * count, "roi")
    return [replace(stretch, crop=(ends[at], ends[count + at])) for at, stretch in enumerate(stretches)]


def _source_positions(
    g: Builder, stretch: Stretch, length: Dim, transform: Transform, is_nearest: bool
) -> Value:
    """Where in the input each element of the output lies."""
    size, at = stretch.size, g.cast(g.iota(stretch.size), DType.FLOAT64)
    several, gaps = _real(g, size) > 1, dims.maximum(size - 1, 1)
    if stretch.crop:
        start, end = stretch.crop
        spread = start * (length - 1) + at * (end - start) * (length - 1) / gaps
        return g.where(several, spread, (start + end) * (length - 1) / 2)
    if transform == "align_corners":
        return at * (length - 1) / gaps
    at = (at if transform == "asymmetric" else at + 0.5) * stretch.of / stretch.to
    if is_nearest and stretch.from_scale:  # drops the error of a scale such as 0.6, so that ties stay ties
        at = g.cast(g.cast(at, DType.FLOAT32), DType.FLOAT64)
    if transform in ("asymmetric", "tf_half_pixel_for_nn"):
        return at
    if transform == "half_pixel_symmetric":
        at = at + (length - size * stretch.of / stretch.to) / 2
    return g.where(several, at - 0.5, 0) if transform == "pytorch_half_pixel" else at - 0.5


def _clamped_index(g: Builder, at: Value, length: Dim) -> Value:
    return g.clip(g.cast(at, DType.INT64), 0, length - 1)


def _rounded(g: Builder, stretch: Stretch, at: Value, rounding: Rounding | None) -> Value:
    if rounding is None:
        return g.where(stretch.to < stretch.of, g.apply("ceil", at), g.apply("floor", at))
    if rounding == "round_prefer_floor":
        return g.apply("ceil", at - 0.5)
    return g.apply("floor", at + 0.5) if rounding == "round_prefer_ceil" else g.apply(rounding, at)


def _repeats(stretch: Stretch, length: Dim, transform: Transform, rounding: Rounding | None) -> int | None:
    """How often nearest-neighbour sampling repeats each element, if that is all that it does."""
    if transform == "asymmetric":
        is_even = rounding in ("floor", None)
    else:
        is_even = transform == "half_pixel" and rounding in ("round_prefer_floor", "round_prefer_ceil")
    times = dims.exact_quotient(stretch.size, length)
    if not (is_even and isinstance(times, int)):
        return None
    return times if is_constant(stretch.to, times) or not is_constant(stretch.of, 1) else None


@dataclass(frozen=True)
class Filter:
    radius: int
    cubic_coefficient: float
    antialias: int
    exclude_outside: int

    def apply(self, g: Builder, x: Value, stretch: Stretch, at: Value) -> Value:
        axis, length = stretch.axis, x.shape[stretch.axis]
        positions, weights = self._taps(g, stretch, at, length)
        indices, weights = _clamped_index(g, positions, length), g.cast(weights, x.dtype)
        if self.antialias:
            # Every sample has as many taps as the widest. A spare one must not bring in a NaN.
            weights = along_channels(g, weights, x.rank + 1, axis)
            terms = g.where(g.apply("eq", weights, 0), 0, g.gather(x, axis, indices) * weights)
            return g.squeeze(g.reduce("add", terms, [axis]), [axis])
        taps = range(2 * self.radius)
        products = (g.gather(x, axis, indices[t]) * along_channels(g, weights[t], x.rank, axis) for t in taps)
        return reduce(Value.__add__, products)

    def _taps(self, g: Builder, stretch: Stretch, at: Value, length: Dim) -> tuple[Value, Value]:
        """Positions in the input, and their weights: both `[taps, size]`."""
        reach: Dim = self.radius
        if self.antialias:
            widening = g.where(stretch.to > 0, g.apply("max", stretch.of / stretch.to, 1), 1)
            reach = _floor_size(g, g.apply("ceil", widening * self.radius)) * dims.minimum(stretch.size, 1)
        offsets = g.cast(g.iota(2 * reach) + (1 - reach), DType.FLOAT64)
        positions = g.apply("floor", at) + offsets[:, None]
        distance = g.apply("abs", positions - at)
        if self.antialias:
            distance = distance / widening
        if self.radius == 1:
            weights = g.apply("max", 1 - distance, 0)
        else:
            weights = cubic_weight(g, distance, self.cubic_coefficient)
        if self.exclude_outside:
            weights = g.where((positions >= 0) & (positions < length), weights, 0)
        if self.antialias or self.exclude_outside:
            weights = weights / g.reduce("add", weights, [0])
        return positions, weights


def resize(
    g: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    axes: Sequence[int] = (),
    antialias: int = 0,
    coordinate_transformation_mode: Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    nearest_mode: Literal[Rounding, ""] = "round_prefer_floor",
) -> Value:
    """An empty `nearest_mode` is that of earlier opsets: down when enlarging, and up when shrinking."""
    radius, transform, rounding = RADIUS[mode], coordinate_transformation_mode, nearest_mode or None
    axes = distinct_axes(axes or range(x.rank), x.rank)
    if is_given(sizes) and not is_given(scales):
        stretches = _by_sizes(g, x, axes, sizes, keep_aspect_ratio_policy)
    elif is_given(scales) and not is_given(sizes):
        stretches = list(map(partial(_by_scale, g, x), axes, _elements(g, scales, len(axes), "scales")))
    else:
        raise ModelError("exactly one of scales and sizes must be given")
    if transform == "tf_crop_and_resize":
        stretches = _cropped(g, stretches, roi)

    y, outside = as_float(g, x) if radius else x, []
    for stretch in stretches:
        axis, length = stretch.axis, x.shape[stretch.axis]
        if stretch.changes_nothing(length):
            continue
        g.require(dims.minimum(stretch.size, 1), "<=", length, "cannot enlarge axis {}, which is empty", axis)
        at = _source_positions(g, stretch, length, transform, not radius)
        if radius:
            y = Filter(radius, cubic_coeff_a, antialias, exclude_outside).apply(g, y, stretch, at)
        elif times := _repeats(stretch, length, transform, rounding):
            y = g.gather(y, axis, g.iota(stretch.size) / times)
        else:
            y = g.gather(y, axis, _clamped_index(g, _rounded(g, stretch, at, rounding), length))
        if stretch.crop:
            outside.append(along_channels(g, (at < 0) | (at > length - 1), x.rank, axis))
    if outside:
        y = g.where(reduce(operator.or_, outside), extrapolation_value, y)
    return _round_to(g, y, x.dtype) if radius else y
