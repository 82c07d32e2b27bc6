"""Computes only the rows that a slice keeps, such as the one token that a classifier reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from graphkiln.ir import Dim, Node, Value
from graphkiln.ops import (
    Attention,
    Cast,
    Elementwise,
    MatMul,
    Normalize,
    Reshape,
    Slice,
    Softmax,
    Transpose,
    View,
)
from graphkiln.ops.shape_rules import with_item
from graphkiln.passes.attention import rebuild_attention
from graphkiln.passes.engine import Rewriter, rewrite
from graphkiln.passes.views import axis_groups, reshaped

_MAX_NODES = 64


@rewrite(Slice)
def slice_before_computing(g: Rewriter, node: Node) -> Value | None:
    (x,), op = node.inputs, node.op
    cut = [axis for axis in range(x.rank) if (op.starts[axis], op.shape[axis]) != (0, x.shape[axis])]
    if not cut or set(op.steps) != {1}:
        return None
    cone, size = _private_cone(g, x, cut[0]), op.shape[cut[0]]
    if not any(_gains(value.producer, size) for value in cone):
        return None
    copies: dict[tuple[Value, int], Value] = {}

    def narrowed(value: Value, axis: int | None) -> Value:
        if axis is None or value.shape[axis] == 1:
            return value
        return copies.get((value, axis)) or g.narrow(value, axis, op.starts[cut[0]], size)

    for value, (axis, operand_axes) in reversed(cone.items()):
        step = value.producer
        operands = list(map(narrowed, step.inputs, operand_axes))
        if isinstance(step.op, Attention):
            copies[value, axis] = rebuild_attention(g, step.op, operands, lambda table: narrowed(table, -2))
        elif isinstance(step.op, Reshape):
            copies[value, axis] = reshaped(g, operands[0], with_item(value.shape, axis, size))
        else:
            copies[value, axis] = g.emit(step.op, *operands)
    return g.strided(copies[x, cut[0]], with_item(op.starts, cut[0], 0), op.steps, op.shape)


def _gains(node: Node, size: Dim) -> bool:
    """A slice of symbolic size often only renames it. That matters between the pieces of an attention."""
    if isinstance(size, int):
        return not isinstance(node.op, View)
    return isinstance(node.op, MatMul) and node.inputs[1].data is None


def _private_cone(g: Rewriter, end: Value, axis: int) -> dict[Value, tuple[int, Sequence[int | None]]]:
    """The values that only the slice needs, from `end` back, with their own and their operands' cut axes."""
    cone: dict[Value, tuple[int, Sequence[int | None]]] = {}
    pending, reads = [(end, axis)], Counter[tuple[Value, int]]()
    while pending and len(cone) < _MAX_NODES:
        value, axis = pending.pop()
        reads[value, axis] += 1
        if reads[value, axis] != max(g.reads(value), 1) or value.shape[axis] == 1:
            continue
        if (axes := _operand_axes(value.producer, axis)) is not None:
            cone[value] = axis, axes
            pending += [(x, at) for x, at in zip(value.producer.inputs, axes, strict=True) if at is not None]
    return cone


def _operand_axes(node: Node, axis: int) -> Sequence[int | None] | None:
    """The axis of each operand that an axis of the result follows. None if its positions are mixed."""
    op = node.op
    match op:
        case Elementwise() | Cast():
            return [axis] * len(node.inputs)
        case Normalize() if axis not in op.axes:
            return [axis]
        case Softmax() if axis != op.axis:
            return [axis]
        case Transpose():
            return [op.order[axis]]
        case Reshape():
            groups = axis_groups(node.inputs[0].shape, op.shape) or []
            return next(([old[0]] for old, new in groups if new == [axis] and len(old) == 1), None)
        case MatMul() if axis < node.output.rank - 1:
            return [axis, None if axis == node.output.rank - 2 else axis]
        case MatMul() if node.inputs[1].data is None:  # weights stay whole, for the layers that share them
            return [None, axis]
        case Attention() if axis == node.output.rank - 2:
            return [axis, None, None, *[axis] * (len(node.inputs) - 3)]
    return None


RULES = (slice_before_computing,)
