"""Concatenations that are nested, or taken apart again."""

from __future__ import annotations

import bisect
import itertools

from graphkiln.ir import Node, Value, dims
from graphkiln.ops import Concat, Slice
from graphkiln.ops.rules import with_item
from graphkiln.passes.engine import Rewriter, rewrite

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
    index = (
        bisect.bisect(edges, False, hi=len(concat.inputs), key=lambda edge: not dims.known_le(edge, low)) - 1
    )
    if index < 0 or not dims.known_le(high + 1, edges[index + 1]):
        return None
    return g.strided(
        concat.inputs[index], with_item(op.starts, axis, first - edges[index]), op.steps, op.shape
    )


RULES = (flatten_concats, slice_one_part)
