"""Slice. Bounds that usually lie inside their axis are guarded and not clamped, to keep sizes simple."""

from __future__ import annotations

from collections.abc import Sequence

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import settled, usually
from graphkiln.ir import Dim, Value, dims
from graphkiln.ir.dims import MAX_SIZE
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import distinct_axes, flipped

_FAR = 10**9  # exporters write "to the end" as this, or as the largest int32 or int64


@importer("Slice")
def slice_1(
    g: Builder, x: Value, *, starts: list[int], ends: list[int], axes: list[int] | None = None
) -> Value:
    return _slice(g, x, starts, ends, axes, None)


@importer("DynamicSlice")  # its experimental forerunner, which PyTorch wrote for opset 9
@importer("Slice", since=10)
def slice_(
    g: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    along = None if axes is None else g.integers_in(axes)
    return _slice(g, x, g.sizes_in(starts), g.sizes_in(ends), along, g.sizes_in(steps) if steps else None)


def _slice(
    g: Builder,
    x: Value,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[int] | None,
    steps: Sequence[Dim] | None,
) -> Value:
    axes = distinct_axes(range(len(starts)) if axes is None else axes, x.rank)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _slice_axis(g, x, axis, start, end, step)
    return x


def _slice_axis(g: Builder, x: Value, axis: int, start: Dim, end: Dim, step: Dim) -> Value:
    length = x.shape[axis]
    if isinstance(step, int) and step > 0:
        first, last = _position(g, start, length, is_end=False), _position(g, end, length, is_end=True)
        if first is not None and last is not None and _ordered(g, first, last):
            return g.narrow(x, axis, first, dims.ceil_div(last - first, step), min(step, MAX_SIZE))
    if step == -1 and start == -1 and isinstance(end, int) and end <= -MAX_SIZE:
        return flipped(g, x, axis)
    x = g.slice(x, axis, start, end, step)
    if any(map(dims.depends_on_data, (start, end, step))):
        x = g.narrow(x, axis, 0, settled(g, x.shape[axis]))
    return x


def _position(g: Builder, index: Dim, length: Dim, *, is_end: bool) -> Dim | None:
    """Where a bound of a forward slice falls, if that needs no clamping at run time.

    A fixed window, as in `x[-100:]`, is often longer than the axis. A trim, as in `x[100:]`, seldom is.
    """
    if isinstance(index, int):
        if isinstance(length, int):
            return dims.clamp(index + length * (index < 0), 0, length)
        if abs(index) >= MAX_SIZE or (abs(index) >= _FAR and usually(g, length, abs(index))):
            return length if index > 0 else 0
        is_window = abs(index) > 1 and (index > 0) == is_end
        is_inside = dims.known_le(abs(index), length) if is_window else usually(g, abs(index), length)
        return index + length * (index < 0) if is_inside else None
    if dims.known_le(index, 0):
        return length + index if usually(g, index, -1) and usually(g, -index, length) else None
    return index if usually(g, 0, index) and usually(g, index, length) else None


def _ordered(g: Builder, first: Dim, last: Dim) -> bool:
    return first == 0 or usually(g, first, last)
