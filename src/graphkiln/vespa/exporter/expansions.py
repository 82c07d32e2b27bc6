"""Operators that Vespa has no function for, in terms of those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.ir import Array, DType, Op, TensorType, Value, dims
from graphkiln.ops import Builder, Conv, Cumulative, Pad, Pool, Reshape, Scatter, Softmax, Sort, Window
from graphkiln.ops.reductions import identity_of
from graphkiln.ops.shape_rules import concrete, with_item


@dataclass(frozen=True)
class Patches(Op):
    """A view of padded `[batch, channels, *space]` as `[batch, channels, *kernel, *output]`."""

    window: Window

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, (*x.shape[:2], *self.window.kernel, *self.window.output))

    def evaluate(self, x: Array) -> Array:
        grid = np.indices(concrete((*self.window.kernel, *self.window.output)), sparse=True)
        return x[(..., *self.positions(*grid))]

    def positions(self, *indices: Any) -> list[Any]:
        """The place in space that an index along each axis of the kernel, and of the output, stands for."""
        window = self.window
        fields = zip(indices, indices[window.rank :], window.dilations, window.strides, strict=False)
        return [tap * dilation + output * stride for tap, output, dilation, stride in fields]


def _patches(g: Builder, window: Window, x: Value, fill: float) -> Value:
    after = (dims.maximum(amount, 0) for amount in window.overhang(x.shape[2:]))
    return g.emit(Patches(window), g.pad(x, (0, 0, *window.before), (0, 0, *after), fill))


def _conv(op: Conv, g: Builder, x: Value, weights: Value) -> Value:
    batch, outputs, depth = x.shape[0], weights.shape[0], dims.product(weights.shape[1:])
    places = dims.product(op.window.output)
    patches = g.reshape(_patches(g, op.window, x, 0), (batch, op.groups, depth, places))
    product = g.matmul(g.reshape(weights, (op.groups, outputs // op.groups, depth)), patches, op.dtype)
    return g.reshape(product, (batch, outputs, *op.window.output))


def _pool(op: Pool, g: Builder, x: Value) -> Value:
    taps = range(2, 2 + op.window.rank)
    patches = _patches(g, op.window, x, identity_of(op.combine, x.dtype))
    return g.squeeze(g.reduce(op.combine, patches, taps), taps)


def _pad(op: Pad, g: Builder, x: Value, fill: Value) -> Value:
    for axis, amounts in enumerate(zip(op.before, op.after, strict=True)):
        before, after = (g.broadcast(fill, with_item(x.shape, axis, amount)) for amount in amounts)
        x = g.concat([before, x, after], axis)
    return x


def _cumulative(op: Cumulative, g: Builder, x: Value) -> Value:
    position, rows = g.iota(x.shape[op.axis]), g.move_axis(x, op.axis, -1)
    earlier = g.where(position <= position[:, None], rows[..., None, :], identity_of(op.combine, x.dtype))
    return g.move_axis(g.reduce(op.combine, earlier, [-1])[..., 0], -1, op.axis)


def _sort(op: Sort, g: Builder, x: Value) -> Value:
    """An element's place is the number of those that go before it."""
    position, rows = g.iota(x.shape[op.axis]), g.move_axis(x, op.axis, -1)
    own, other = rows[..., None], rows[..., None, :]
    low, high = (own, other) if op.descending else (other, own)
    wins, ties = low < high, g.apply("eq", low, high)
    if x.dtype.is_float:
        wins |= g.apply("isnan", high) & ~g.apply("isnan", low)
        ties |= g.apply("isnan", high) & g.apply("isnan", low)
    places = g.reduce("add", g.cast(wins | (ties & (position < position[:, None])), DType.INT64), [-1])
    chosen = g.cast(g.apply("eq", places, g.iota(op.count)), DType.INT64) * position[:, None]
    return g.move_axis(g.reduce("add", chosen, [-2])[..., 0, :], -1, op.axis)


def _scatter(op: Scatter, g: Builder, x: Value, updates: Value, *indices: Value) -> Value:
    """Compares every place with the place of every update."""
    sizes = concrete(x.shape)
    indexed = sizes[op.axis : op.axis + len(indices)]
    outer, inner = math.prod(sizes[: op.axis]), math.prod(sizes[op.axis + len(indices) :])
    target = g.constant(0)
    for index, size in zip(indices, indexed, strict=True):
        target = target * size + g.cast(index, DType.INT64) % size
    count = target.tensor.size
    if count == 0:
        return x
    hits = g.apply("eq", g.iota(math.prod(indexed))[:, None], g.flatten(target))
    old, new = g.reshape(x, (outer, math.prod(indexed), inner)), g.reshape(updates, (outer, count, inner))
    if op.combine is None:
        last = g.reduce("max", g.where(hits, g.iota(count), -1), [1])
        return g.reshape(g.where(last >= 0, g.gather(new, 1, last[:, 0]), old), x.shape)
    spread = g.where(hits[..., None], new[:, None], identity_of(op.combine, x.dtype))
    return g.reshape(g.apply(op.combine, old, g.reduce(op.combine, spread, [2])[:, :, 0]), x.shape)


def softmax_on_original_axes(g: Builder, op: Softmax, matrix: Value) -> Value | None:
    """Before opset 13 a softmax spans several axes. Vespa can reduce them together, with no reshape."""
    if not isinstance(matrix.producer.op, Reshape) or op.axis != matrix.rank - 1:
        return None
    (x,) = matrix.producer.inputs
    for first in range(x.rank):
        if dims.product(x.shape[first:]) == matrix.shape[-1]:
            powers = g.apply("exp", x - g.reduce("max", x, range(first, x.rank)))
            return g.reshape(powers / g.reduce("add", powers, range(first, x.rank)), matrix.shape)
    return None


EXPANSIONS: dict[type[Op], Callable[..., Value | tuple[Value, ...]]] = {
    Conv: _conv,
    Cumulative: _cumulative,
    Pad: _pad,
    Pool: _pool,
    Scatter: _scatter,
    Sort: _sort,
}
