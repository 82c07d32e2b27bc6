"""Reading and writing elements at places that data chooses."""

from __future__ import annotations

from typing import Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.tensors import MAX_RANK
from graphkiln.ir import DType, Value
from graphkiln.ir.folding import symbolic_elements
from graphkiln.ops import Builder
from graphkiln.ops.functions import NUMBERS
from graphkiln.ops.lowerings.operands import require_within
from graphkiln.ops.shape_rules import normal_axis, with_item

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]


@importer("Gather")
def gather(g: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normal_axis(axis, x.rank)
    known = symbolic_elements(indices) if indices.dtype.is_integer and indices.tensor.size == 1 else None
    if known is None:
        return g.gather(x, axis, indices)
    taken = g.subscript(x, (*[slice(None)] * axis, known.item()))  # a view, where a gather would copy
    return g.unsqueeze(taken, range(axis, axis + indices.rank))


@importer("GatherElements")
def gather_elements(g: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return g.gather(x, 0, *_along(g, x, indices, axis))


@importer("GatherND")
def gather_nd(g: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ModelError(f"batch_dims is {batch_dims}, which is not below the ranks of both inputs")
    indices = g.with_shape(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:]), "the batch sizes")
    batch = [g.positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    if not (places := batch + _coordinates(g, indices)):  # each empty index picks all of `x`
        return g.broadcast(x, (*indices.shape[:-1], *x.shape))
    return g.gather(x, 0, *places)


@importer("Scatter", "ScatterElements")
def scatter_elements(
    g: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    return _scatter(g, x, _along(g, x, indices, axis), updates, reduction)


@importer("ScatterND")
def scatter_nd(
    g: Builder, x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none"
) -> Value:
    if places := _coordinates(g, indices):
        return _scatter(g, x, places, updates, reduction)
    whole = g.full(indices.shape[:-1], 0, DType.INT64)  # each empty index picks all of `x`
    return _scatter(g, x[None], [whole], updates, reduction)[0]


def _scatter(g: Builder, x: Value, indices: list[Value], updates: Value, reduction: Reduction) -> Value:
    if reduction == "mean":
        return _scatter_mean(g, x, indices, updates)
    if x.dtype is DType.BOOL and reduction in ("add", "mul"):
        reduction = "max" if reduction == "add" else "min"
    return g.scatter(x, 0, indices, updates, None if reduction == "none" else reduction)


def _scatter_mean(g: Builder, x: Value, indices: list[Value], updates: Value) -> Value:
    if x.dtype.kind not in NUMBERS or updates.dtype is not x.dtype:
        raise ModelError("a mean needs data and updates of one numeric type")
    wide = {"float": DType.FLOAT64, "signed": DType.INT64, "unsigned": DType.UINT64}[x.dtype.kind]
    total = g.scatter(g.cast(x, wide), 0, indices, g.cast(updates, wide), "add")
    count = g.scatter(g.full(x.shape, 1, wide), 0, indices, g.full(updates.shape, 1, wide), "add")
    return g.cast((total if wide.is_float else total - total % count) / count, x.dtype)  # integers round down


def _along(g: Builder, x: Value, indices: Value, axis: int) -> list[Value]:
    """An index for every axis: `indices` for one, and each element's own position for the others."""
    if x.rank != indices.rank:
        raise ModelError(f"the data has rank {x.rank}, but the indices have rank {indices.rank}")
    axis = normal_axis(axis, x.rank)
    return [indices if at == axis else g.positions(indices.shape, at) for at in range(x.rank)]


def _coordinates(g: Builder, indices: Value) -> list[Value]:
    """The last axis of `indices`, taken apart."""
    count = g.assume(indices.shape[normal_axis(-1, indices.rank)])
    if count > MAX_RANK:
        raise ModelError(f"an index has {count} coordinates, more than any tensor has axes")
    return [indices[..., position] for position in range(count)]


@importer("TensorScatter")
def tensor_scatter(
    g: Builder,
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = normal_axis(axis, cache.rank)
    if axis == 0 or update.rank != cache.rank:
        raise ModelError("the cache and the update need the same rank, and an axis other than the batch's")
    leading = with_item(cache.shape, axis, update.shape[axis])[: axis + 1]
    indices = [g.positions(leading, at) for at in range(axis + 1)]
    if write_indices is not None:
        offsets = g.with_shape(g.cast(write_indices, DType.INT64), leading[:1], "the batch sizes")
        if mode == "linear":
            require_within(g, offsets, 0, cache.shape[axis] - update.shape[axis], "a write index")
        indices[axis] += g.unsqueeze(offsets, range(1, axis + 1))
    if mode == "circular":
        indices[axis] %= cache.shape[axis]
    return g.scatter(cache, 0, indices, update)


@importer("ReverseSequence")
def reverse_sequence(
    g: Builder, x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Value:
    if batch_axis == time_axis or x.rank < 2:
        raise ModelError("batch_axis and time_axis must be the input's first two axes")
    lengths = g.with_shape(g.cast(lengths, DType.INT64), [x.shape[batch_axis]], "the batch sizes")
    require_within(g, lengths, 0, x.shape[time_axis], "a sequence length")
    lengths, time = g.unsqueeze(lengths, [time_axis]), g.positions(x.shape[:2], time_axis)
    source, rows = g.where(time < lengths, lengths - 1 - time, time), g.positions(x.shape[:2], batch_axis)
    return g.gather(x, 0, *((rows, source) if time_axis else (source, rows)))
