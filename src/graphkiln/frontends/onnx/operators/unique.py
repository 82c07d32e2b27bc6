"""Unique, as a stable sort and a search for the places where the sorted elements change."""

from __future__ import annotations

import numpy as np

from graphkiln.frontends.onnx.operators.masks import true_positions
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Array, DType, TensorType, Value
from graphkiln.ops import Builder, Cumulative, Sort
from graphkiln.ops.functions import ORDERED
from graphkiln.ops.opaque import interpret
from graphkiln.ops.shape_rules import normal_axis


@importer("Unique")
def unique(g: Builder, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = (g.flatten(x), 0) if axis is None else (x, normal_axis(axis, x.rank))
    keys, length = x, x.shape[axis]
    if x.rank > 1 or x.dtype.kind not in ORDERED:
        (keys,) = interpret(g, _ranks, [g.widen(g.move_axis(x, axis, 0))], TensorType(DType.INT64, (length,)))
    order = g.emit(Sort(0, length), keys)
    is_first = _differs_from_previous(g, g.gather(keys, 0, order))
    firsts = g.gather(order, 0, true_positions(g, is_first))
    groups = _unsorted(g, g.emit(Cumulative("add", 0), g.cast(is_first, DType.INT64)) - 1, order)
    if not sorted:
        by_position = g.emit(Sort(0, firsts.shape[0]), firsts)
        firsts = g.gather(firsts, 0, by_position)
        groups = g.gather(_unsorted(g, g.iota(firsts.shape[0]), by_position), 0, groups)
    ones = g.full([length], 1, DType.INT64)
    counts = g.scatter(g.full(firsts.shape, 0, DType.INT64), 0, [groups], ones, "add")
    return [g.gather(x, axis, firsts), firsts, groups, counts]


def _differs_from_previous(g: Builder, x: Value) -> Value:
    position = g.iota(x.shape[0])
    previous = g.gather(x, 0, g.apply("max", position - 1, 0))
    same = g.apply("eq", x, previous)
    if x.dtype.is_float:
        same |= g.apply("isnan", previous)  # NaNs sort last, and count as one value
    return ~same | (position < 1)


def _unsorted(g: Builder, x: Value, order: Value) -> Value:
    return g.scatter(g.full(x.shape, 0, x.dtype), 0, [order], x)


def _ranks(slices: Array) -> Array:
    """Integers that sort and compare as the slices do."""
    if not slices.size:
        return np.zeros(len(slices), np.int64)
    codes = np.unique(slices, return_inverse=True)[1].reshape(len(slices), -1)
    return np.unique(codes, axis=0, return_inverse=True)[1].ravel()
