"""Pad and CenterCropPad."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import scalar, settled, usually
from graphkiln.ir import Dim, Operand, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import distinct_axes, is_given, pad_axis, zero
from graphkiln.ops.shape_rules import with_item

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]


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
    fill = scalar(g, value) if is_given(value) else zero(g, x.dtype)
    return _pad(g, x, g.sizes_in(pads), g.integers_in(axes) if axes else None, mode, fill)


def _pad(
    g: Builder, x: Value, pads: Sequence[Dim], axes: Sequence[int] | None, mode: PadMode, fill: Operand
) -> Value:
    axes = distinct_axes(range(x.rank) if axes is None else axes, x.rank)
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
    if sides := _sides(g, x, axis, before, after, mode):
        return g.concat([sides[0], x, sides[1]], axis)
    index = g.iota(settled(g, total)) - before
    if mode == "edge":
        return g.gather(x, axis, g.clip(index, 0, length - 1))
    if mode == "wrap":
        return g.gather(x, axis, index % length)
    period = dims.maximum(2 * length - 2, 1)
    return g.gather(x, axis, g.apply("min", index % period, -index % period))


def _sides(
    g: Builder, x: Value, axis: int, before: Dim, after: Dim, mode: PadMode
) -> tuple[Value, Value] | None:
    """The padding as two views, which copy faster than a gather, if it is not longer than the tensor."""
    if not isinstance(before, int) or not isinstance(after, int):
        return None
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
    sizes, axes = g.sizes_in(shape), distinct_axes(range(x.rank) if axes is None else axes, x.rank)
    if len(sizes) != len(axes):
        raise ModelError(f"it has {len(sizes)} sizes for {len(axes)} axes")
    for axis, size in zip(axes, sizes, strict=True):
        size = g.as_size(size)
        missing, surplus = dims.maximum(size - x.shape[axis], 0), dims.maximum(x.shape[axis] - size, 0)
        padded = pad_axis(g, x, axis, missing // 2, missing - missing // 2, zero(g, x.dtype))
        x = g.narrow(padded, axis, surplus // 2, size)
    return x
