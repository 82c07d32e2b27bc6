"""Operators that choose elements by a mask of truths."""

from __future__ import annotations

from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import usually
from graphkiln.ir import DType, Symbol, Value, dims
from graphkiln.ir.dims import MAX_SIZE
from graphkiln.ops import Builder, NonZero
from graphkiln.ops.lowerings.operands import zero
from graphkiln.ops.shape_rules import normal_axis


@importer("Where")
def where(g: Builder, condition: Value, a: Value, b: Value) -> Value:
    return g.where(condition, a, b)


@importer("NonZero")
def non_zero(g: Builder, x: Value) -> Value:
    is_set = ~g.apply("eq", x, zero(g, x.dtype)) if x.dtype is DType.STRING else g.cast(x, DType.BOOL)
    flat = true_positions(g, g.flatten(is_set))
    if not x.rank:
        return g.full((0, *flat.shape), 0, DType.INT64)
    coordinates = []
    for size in reversed(x.shape[1:]):
        coordinates.append(flat % size)
        flat = flat / size
    return g.stack([flat, *reversed(coordinates)], 0)


@importer("Compress")
def compress(g: Builder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, condition = g.flatten(x) if axis is None else x, g.flatten(condition)
    size, length = x.shape[normal_axis(axis or 0, x.rank)], condition.shape[0]
    if not dims.is_late(size - length) and not usually(g, length, size):  # surplus conditions are ignored
        condition = g.narrow(condition, 0, 0, dims.minimum(length, size))
    return g.gather(x, axis or 0, true_positions(g, condition))


def true_positions(g: Builder, mask: Value) -> Value:
    if mask.data is not None and mask.rank == 1 and mask.dtype is DType.BOOL:
        return g.constant(mask.data.nonzero()[0], DType.INT64)
    known, key = g.scopes[-1].known, (NonZero, mask)
    if key not in known:  # selections by one mask then have provably the same size
        count = Symbol("count", 0, min(dims.bounds(mask.tensor.size)[1], MAX_SIZE), late=True)
        known[key] = g.emit_all(NonZero(count), mask)
    return known[key][0]
