"""Computes a node's results while the graph is built, where its inputs allow it."""

from __future__ import annotations

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.dims import MAX_FORMULA_LENGTH, Dim, length_of
from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Node, Value
from graphkiln.ir.interpreter import run_node
from graphkiln.ir.intrinsics import Constant, Sizes
from graphkiln.ir.op import Array
from graphkiln.ir.types import TensorType

FREE_GROWTH_BYTES = 1 << 16  # past this, a folded result may be no larger than its inputs
FOLDING_ROOM_BYTES, FOLDING_ROOM_FACTOR = 256 << 20, 16  # for all of a graph's folded results together
FOLDING_ROOM = f"{FOLDING_ROOM_BYTES >> 20} MiB and {FOLDING_ROOM_FACTOR} times the given constants"
MAX_SYMBOLIC_ELEMENTS = 64

_SIZE_TYPES = (DType.INT64, DType.INT32, DType.BOOL)


def fold(node: Node) -> list[Array] | None:
    """The results as arrays. An array of objects for an integer result holds dimensions."""
    op = node.op
    if isinstance(op, Constant | Sizes) or not (op.pure and op.folds and node.outputs):
        return None
    if op.uses or op.defines:
        return None
    if not all(isinstance(value.type, TensorType) and value.type.is_static for value in node.outputs):
        return None
    constants = [value.data for value in node.inputs if value.data is not None]
    try:
        if len(constants) < len(node.inputs):
            return _fold_symbolic(node)
        allowed = max(FREE_GROWTH_BYTES, sum(array.nbytes for array in constants))
        if node.subgraphs or sum(_bytes(value) for value in node.outputs) > allowed:
            return None
        return run_node(node, constants, {})
    except InputError:
        return None  # it may be in a branch that never runs


def held_bytes(array: Array) -> int:
    """With the text of any strings."""
    strings = (item for item in array.flat if isinstance(item, str)) if array.dtype == object else ()
    return array.nbytes + sum(map(len, strings))


def symbolic_elements(value: Value) -> Array | None:
    """The elements of a small integer tensor as dimensions, if they are known."""
    op = value.producer.op
    if isinstance(op, Sizes):
        return np.array(op.values, object).reshape(op.shape)
    if value.data is not None and value.dtype in _SIZE_TYPES and value.data.size <= MAX_SYMBOLIC_ELEMENTS:
        return value.data.astype(np.int64).astype(object)
    return None


def _fold_symbolic(node: Node) -> list[Array] | None:
    result = node.outputs[0]
    if len(node.outputs) > 1 or result.dtype not in _SIZE_TYPES:
        return None
    if _bytes(result) > MAX_SYMBOLIC_ELEMENTS * result.dtype.itemsize:
        return None
    inputs = [symbolic_elements(value) for value in node.inputs]
    if any(array is None for array in inputs):
        return None
    elements = node.op.evaluate_symbolic(*inputs)
    if elements is None:
        return None
    array = np.asarray(elements, object)
    return [array] if node.op.moves_data or all(map(_is_short, array.flat)) else None


def _is_short(dim: Dim) -> bool:
    return length_of(dim) <= MAX_FORMULA_LENGTH


def _bytes(value: Value) -> int:
    size = value.tensor.size
    assert isinstance(size, int)
    return size * value.dtype.itemsize
