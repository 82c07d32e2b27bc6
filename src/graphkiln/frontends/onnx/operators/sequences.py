"""Sequences. Where the items are known while importing, only tensors reach the graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphkiln.errors import GuardFailed, InputError, ModelError, NeedsExample
from graphkiln.frontends.onnx.operators.splitting import split_into
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import one_size, scalar
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import Array, Dim, DType, SequenceType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.containers import MAX_LISTED_ITEMS, MakeSequence, Unstack, common_sequence, sequence_of
from graphkiln.ops.control import COUNT
from graphkiln.ops.opaque import OpenTensor, interpret
from graphkiln.ops.shape_rules import normal_axis, with_item

_NO_SUCH_POSITION = "position {} is out of range for a sequence of {}"


def known_items(sequence: Value) -> list[Value] | None:
    return list(sequence.producer.inputs) if isinstance(sequence.producer.op, MakeSequence) else None


def make_sequence(g: Builder, dtype: DType, items: Sequence[Value] = ()) -> Value:
    return g.emit(MakeSequence(dtype), *items)


@importer("SequenceEmpty")
def sequence_empty(g: Builder, *, dtype: int = 1) -> Value:
    return make_sequence(g, element_type(dtype))


@importer("SequenceConstruct")
def sequence_construct(g: Builder, first: Value, *rest: Value) -> Value:
    return make_sequence(g, first.dtype, [first, *rest])


@importer("SequenceLength")
def sequence_length(g: Builder, sequence: Value) -> Value:
    _sequence_type(sequence)
    if (items := known_items(sequence)) is not None:
        return g.constant(len(items), DType.INT64)
    if isinstance(sequence.producer.op, Unstack):
        return g.constant(sequence.producer.inputs[0].shape[0], DType.INT64)
    return interpret(g, len, [sequence], COUNT)[0]


@importer("SequenceAt")
def sequence_at(g: Builder, sequence: Value, position: Value) -> Value:
    items, position = known_items(sequence), scalar(g, position)
    if items is not None and position.data is not None:
        return items[_index(position.data, len(items), ModelError)]
    if items and all(item.type == items[0].type for item in items):
        return g.gather(g.stack(items, 0), 0, position)
    if isinstance(sequence.producer.op, Unstack):
        return g.gather(sequence.producer.inputs[0], 0, position)
    shape = _item_shape(g, sequence, position)

    def item_at(items: list[Array], position: Array) -> Array:
        return _with_rank(items[_index(position, len(items))], len(shape))

    return interpret(g, item_at, [sequence, position], OpenTensor(_dtype(sequence), shape))[0]


@importer("SequenceInsert")
def sequence_insert(g: Builder, sequence: Value, x: Value, position: Value | None = None) -> Value:
    type = common_sequence(_sequence_type(sequence), sequence_of(x.type))
    position = position and scalar(g, position)
    items, is_fixed = known_items(sequence), position is None or position.data is not None
    if items is not None and len(items) < MAX_LISTED_ITEMS and is_fixed:
        at = len(items) if position is None else _index(position.data, len(items), ModelError, spare=1)
        return make_sequence(g, x.dtype, [*items[:at], x, *items[at:]])
    return interpret(g, _inserted, [sequence, x, *([position] if position else [])], type)[0]


@importer("SequenceErase")
def sequence_erase(g: Builder, sequence: Value, position: Value | None = None) -> Value:
    position = g.constant(-1) if position is None else scalar(g, position)
    if (items := known_items(sequence)) is not None and position.data is not None:
        del items[_index(position.data, len(items), ModelError)]
        return make_sequence(g, _dtype(sequence), items)
    return interpret(g, _erased, [sequence, position], _sequence_type(sequence))[0]


@importer("SplitToSequence")
def split_to_sequence(
    g: Builder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    axis = normal_axis(axis, x.rank)
    length = x.shape[axis]
    if split is not None and split.rank:
        count = split.tensor.size
        if isinstance(count, int):
            return make_sequence(g, x.dtype, split_into(g, x, axis, g.sizes_in(split)))
        return _split_while_running(g, x, axis, split)
    chunk = 1 if split is None else one_size(g, split)
    g.require(1, "<=", chunk, "split is {}, but must be positive", chunk)
    drops_axis = split is None and not keepdims
    if isinstance(length, int) and isinstance(chunk, int) and length <= chunk * MAX_LISTED_ITEMS:
        parts = split_into(g, x, axis, [min(chunk, length - start) for start in range(0, length, chunk)])
        return make_sequence(g, x.dtype, [g.squeeze(part, [axis]) if drops_axis else part for part in parts])
    if (chunks := dims.exact_quotient(length, chunk)) is None:
        starts = g.iota(dims.ceil_div(length, dims.maximum(chunk, 1))) * chunk
        return _split_while_running(g, x, axis, g.apply("min", length - starts, chunk))
    if not drops_axis:
        x = g.reshape(x, (*x.shape[:axis], chunks, chunk, *x.shape[axis + 1 :]))
    return g.emit(Unstack(), g.move_axis(x, axis, 0))


def _split_while_running(g: Builder, x: Value, axis: int, sizes: Value) -> Value:
    def split(x: Array, sizes: Array) -> list[Array]:
        if (sizes < 0).any() or sum(sizes.tolist()) != x.shape[axis]:
            raise InputError(f"cannot split an axis of size {x.shape[axis]} into {sizes.tolist()}")
        return np.split(x, np.cumsum(sizes), axis)[:-1]

    shape: tuple[Dim | None, ...] = with_item(x.shape, axis, None)
    return interpret(g, split, [x, g.cast(g.flatten(sizes), DType.INT64)], SequenceType(x.dtype, shape))[0]


@importer("ConcatFromSequence")
def concat_from_sequence(g: Builder, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if items := known_items(sequence):
        return g.stack(items, axis) if new_axis else g.concat(items, axis)
    shape = list(_item_shape(g, sequence, g.constant(0)))
    rank, axis = len(shape), normal_axis(axis, len(shape) + bool(new_axis))
    shape[axis : axis + (not new_axis)] = [None]

    def join(items: list[Array]) -> Array:
        try:
            return (np.stack if new_axis else np.concatenate)([_with_rank(x, rank) for x in items], axis)
        except ValueError:
            raise InputError(f"cannot join tensors of shapes {[x.shape for x in items]}") from None

    return interpret(g, join, [sequence], OpenTensor(_dtype(sequence), shape))[0]


def _sequence_type(sequence: Value) -> SequenceType:
    if not isinstance(sequence.type, SequenceType):
        raise ModelError(f"expected a sequence, not {sequence.type}")
    return sequence.type


def _dtype(sequence: Value) -> DType:
    element = _sequence_type(sequence).element
    if not isinstance(element, DType):
        raise ModelError(f"expected a sequence of tensors, not {sequence.type}")
    return element


def _item_shape(g: Builder, sequence: Value, position: Value) -> tuple[Dim | None, ...]:
    """What is known of an item's shape. If not even its rank is, an example has to show it."""
    type = _sequence_type(sequence)
    if type.shape is not None:
        return type.shape
    if type.is_empty:
        raise ModelError("the sequence is empty")
    items, at = g.example_of(sequence), g.example_of(position)
    if items is None:
        raise NeedsExample("the rank of a sequence's items is not known")
    return (None,) * (items[0 if at is None else _index(at, len(items))].ndim if items else 0)


def _with_rank(item: Array, rank: int) -> Array:
    if item.ndim != rank:
        raise GuardFailed(f"this code is for items of rank {rank}, not {item.ndim}")
    return item


def _index(position: Array | None, length: int, error: type[Exception] = InputError, spare: int = 0) -> int:
    at = int(np.asarray(position))
    if not -length <= at < length + spare:
        raise error(_NO_SUCH_POSITION.format(at, length))
    return at + length if at < 0 else at


def _inserted(items: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    at = len(items) if position is None else _index(position, len(items), spare=1)
    return [*items[:at], x, *items[at:]]


def _erased(items: list[Array], position: Array) -> list[Array]:
    at = _index(position, len(items))
    return items[:at] + items[at + 1 :]
