"""Cutting tensors apart, joining them and padding them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.constants import zero
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import scalar, settled, usually
from graphkiln.ir import Dim, DType, Operand, Value, dims
from graphkiln.ir.dims import MAX_SIZE
from graphkiln.ops import Builder
from graphkiln.ops.rules import normal_axis, with_item

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]

_FAR = 10**9  # exporters write "to the end" as this, or as the largest int32 or int64


@importer("Slice")
def slice_1(
    g: Builder, x: Value, *, starts: list[int], ends: list[int], axes: list[int] | None = None
) -> Value:
    return _slice(g, x, starts, ends, axes, None)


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
    axes = _distinct_axes(axes, x.rank, len(starts))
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
        return g.narrow(x, axis, length - 1, length, -1)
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


def _distinct_axes(axes: Sequence[int] | None, rank: int, count: int) -> list[int]:
    """In the order given. The default is the first `count`."""
    normal = [normal_axis(axis, rank) for axis in (range(count) if axes is None else axes)]
    if len(set(normal)) < len(normal):
        raise ModelError(f"axes {axes} repeat an axis")
    return normal


@importer("Split")
def split_1(
    g: Builder,
    x: Value,
    sizes: Value | None = None,
    *,
    node: NodeInfo,
    axis: int = 0,
    split: list[int] | None = None,
) -> list[Value]:
    if given := g.sizes_in(g.cast(sizes, DType.INT64)) if sizes else split:
        return _split_for(g, x, axis, given, node)
    return _split_for(
        g, x, axis, [x.shape[normal_axis(axis, x.rank)] // len(node.outputs)] * len(node.outputs), node
    )


@importer("Split", since=18)
def split_18(
    g: Builder,
    x: Value,
    sizes: Value | None = None,
    *,
    node: NodeInfo,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Value]:
    if sizes is not None:
        return _split_for(g, x, axis, g.sizes_in(sizes), node)
    if num_outputs not in (None, len(node.outputs)):
        raise ModelError(f"num_outputs is {num_outputs}, but it has {len(node.outputs)} outputs")
    length = x.shape[normal_axis(axis, x.rank)]
    chunk = dims.ceil_div(length, len(node.outputs))
    return _split_for(
        g, x, axis, [*[chunk] * (len(node.outputs) - 1), length - chunk * (len(node.outputs) - 1)], node
    )


def _split_for(g: Builder, x: Value, axis: int, sizes: Sequence[Dim], node: NodeInfo) -> list[Value]:
    if len(sizes) != len(node.outputs):
        raise ModelError(f"it has {len(sizes)} sizes for {len(node.outputs)} outputs")
    return split_into(g, x, axis, sizes)


def split_into(g: Builder, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    sizes = [g.as_size(size, "the size of a part") for size in sizes]
    g.same_size(sum(sizes), x.shape[normal_axis(axis, x.rank)], "the parts' total size and the axis's size")
    starts = itertools.accumulate(sizes, initial=0)
    return [g.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@importer("Concat")
def concat_1(g: Builder, first: Value, *rest: Value, axis: int = 1) -> Value:
    return g.concat([first, *rest], axis)


@importer("Concat", since=4)
def concat(g: Builder, first: Value, *rest: Value, axis: int) -> Value:
    return g.concat([first, *rest], axis)


@importer("Pad")
def pad_1(
    g: Builder, x: Value, *, paddings: list[int], mode: PadMode = "constant", value: float = 0.0
) -> Value:
    return _pad(g, x, paddings, None, mode, value)


@importer("Pad", since=2)
def pad_2(g: Builder, x: Value, *, pads: list[int], mode: PadMode = "constant", value: float = 0.0) -> Value:
    return _pad(g, x, pads, None, mode, value)


@importer("Pad", since=11)
def pad(
    g: Builder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: PadMode = "constant",
) -> Value:
    fill = zero(g, x.dtype) if value is None or value.tensor.size == 0 else scalar(g, value)
    return _pad(g, x, g.sizes_in(pads), g.integers_in(axes) if axes else None, mode, fill)


def _pad(
    g: Builder, x: Value, pads: Sequence[Dim], axes: Sequence[int] | None, mode: PadMode, fill: Operand
) -> Value:
    axes = _distinct_axes(axes, x.rank, x.rank)
    if len(pads) != 2 * len(axes):
        raise ModelError(f"it has {len(pads)} pads for {len(axes)} axes")
    amounts = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    if mode == "constant":
        before, after = ([amounts.get(axis, (0, 0))[side] for axis in range(x.rank)] for side in (0, 1))
        return _pad_with(g, x, before, after, fill)
    for axis, (ahead, behind) in amounts.items():
        x = _extend(g, x, axis, ahead, behind, mode)
    return x


def _pad_with(g: Builder, x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Operand) -> Value:
    x = g.pad(x, before, after, fill)
    for axis, amounts in enumerate(zip(before, after, strict=True)):
        if any(map(dims.depends_on_data, amounts)):
            x = g.narrow(x, axis, 0, settled(g, x.shape[axis]))
    return x


def _extend(g: Builder, x: Value, axis: int, before: Dim, after: Dim, mode: PadMode) -> Value:
    """Pad one axis with its own elements. Negative amounts crop first."""
    total = before + x.shape[axis] + after
    length = g.as_size(x.shape[axis] + dims.minimum(before, 0) + dims.minimum(after, 0))
    x = g.narrow(x, axis, dims.maximum(-before, 0), length)
    if total == length:
        return x
    g.require(dims.minimum(total, 1), "<=", length, "an empty axis has no elements to pad with")
    before, after = dims.maximum(before, 0), dims.maximum(after, 0)
    if (
        isinstance(before, int)
        and isinstance(after, int)
        and (sides := _sides(g, x, axis, before, after, mode))
    ):
        return g.concat([sides[0], x, sides[1]], axis)
    index = g.iota(settled(g, total)) - before
    if mode == "edge":
        return g.gather(x, axis, g.clip(index, 0, length - 1))
    if mode == "wrap":
        return g.gather(x, axis, index % length)
    period = dims.maximum(2 * length - 2, 1)
    return g.gather(x, axis, g.apply("min", index % period, -index % period))


def _sides(
    g: Builder, x: Value, axis: int, before: int, after: int, mode: PadMode
) -> tuple[Value, Value] | None:
    """The padding as two views, which copy faster than a gather, if it is not longer than the tensor."""
    length = x.shape[axis]
    if mode == "edge":
        first, last = g.narrow(x, axis, 0, 1), g.narrow(x, axis, length - 1, 1)
        return (
            g.broadcast(first, with_item(x.shape, axis, before)),
            g.broadcast(last, with_item(x.shape, axis, after)),
        )
    if not usually(g, max(before, after) + (mode == "reflect"), length):
        return None
    if mode == "wrap":
        return g.narrow(x, axis, length - before, before), g.narrow(x, axis, 0, after)
    return g.narrow(x, axis, before, before, -1), g.narrow(x, axis, length - 2, after, -1)


@importer("CenterCropPad")
def center_crop_pad(g: Builder, x: Value, shape: Value, *, axes: list[int] | None = None) -> Value:
    sizes, axes = g.sizes_in(shape), _distinct_axes(axes, x.rank, x.rank)
    if len(sizes) != len(axes):
        raise ModelError(f"it has {len(sizes)} sizes for {len(axes)} axes")
    for axis, size in zip(axes, sizes, strict=True):
        size, none = g.as_size(size), (0,) * x.rank
        missing, surplus = dims.maximum(size - x.shape[axis], 0), dims.maximum(x.shape[axis] - size, 0)
        before, after = with_item(none, axis, missing // 2), with_item(none, axis, missing - missing // 2)
        x = g.narrow(g.pad(x, before, after, zero(g, x.dtype)), axis, surplus // 2, size)
    return x
