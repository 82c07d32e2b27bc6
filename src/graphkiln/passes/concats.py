"""Concatenations that are nested, or taken apart again."""

from __future__ import annotations

import bisect
import itertools

from graphkiln.ir import Node, Value, dims
from graphkiln.ops import Concat, Reshape, Slice, Transpose
from graphkiln.ops.shape_rules import with_item
from graphkiln.passes.engine import Rewriter, rewrite
from graphkiln.passes.matching import input_of
from graphkiln.passes.views import axis_groups, reshaped

_MAX_PARTS = 64  # flattening a long chain one link at a time would take quadratic time


@rewrite(Concat)
def flatten_concats(g: Rewriter, node: Node) -> Value | None:
    parts: list[Value] = []
    for part in node.inputs:
        is_nested = part.producer.op == node.op and not g.is_shared(part)
        parts += part.producer.inputs if is_nested else [part]
    return g.emit(node.op, *parts) if len(node.inputs) < len(parts) <= _MAX_PARTS else None


@rewrite(Slice)
def slice_one_part(g: Rewriter, node: Node) -> Value | None:
    concat, op = node.inputs[0].producer, node.op
    if not isinstance(concat.op, Concat):
        return None
    axis = concat.op.axis
    if concat not in g.memo:
        g.memo[concat] = [0, *itertools.accumulate(part.shape[axis] for part in concat.inputs)]
    edges = g.memo[concat]
    first = op.starts[axis]
    ends = first, first + (op.shape[axis] - 1) * op.steps[axis]
    low, high = ends if dims.known_le(0, op.steps[axis]) else (dims.minimum(*ends), dims.maximum(*ends))
    later = bisect.bisect(edges, False, hi=len(edges) - 1, key=lambda edge: not dims.known_le(edge, low))
    index = later - 1  # the last part that starts at or before `low`
    if index < 0 or not dims.known_le(high + 1, edges[index + 1]):
        return None
    starts = with_item(op.starts, axis, first - edges[index])
    return g.strided(concat.inputs[index], starts, op.steps, op.shape)


@rewrite(Reshape, Transpose)
def concat_in_final_shape(g: Rewriter, node: Node) -> Value | None:
    """For parts that were stacked, and then moved side by side, as the directions of a recurrence are."""
    (x,), op = node.inputs, node.op
    parts = x.producer.inputs
    if not isinstance(x.producer.op, Concat) or g.is_shared(x):
        return None
    axis = x.producer.op.axis
    if not all(part.shape[axis] == 1 and input_of(part, Reshape) for part in parts):
        return None
    if isinstance(op, Transpose):
        moved = [g.transpose(part, op.order) for part in parts]
        return g.concat(moved, op.order.index(axis)) if input_of(moved[0], Reshape) else None
    for old, new in axis_groups(x.shape, op.shape) or ():
        if old[0] == axis and len(new) == 1:
            shape = with_item(op.shape, new[0], dims.product(x.shape[inner] for inner in old[1:]))
            return g.concat([reshaped(g, part, shape) for part in parts], new[0])
    return None


RULES = (flatten_concats, slice_one_part, concat_in_final_shape)
