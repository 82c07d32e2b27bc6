"""Recovers attention from its pieces, and strips its operands of work that the kernel does for less."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from graphkiln.ir import Node, Shape, Value, dims
from graphkiln.ops import Attention, Builder, Cast, Elementwise, MatMul, Reshape, Softmax, View, attend
from graphkiln.passes.engine import Rewriter, rewrite
from graphkiln.passes.matching import input_of, operands_of, scaling, unbroadcast, uniform
from graphkiln.passes.views import reshape_operand, reshaped

_MAX_STEPS = 24  # between one piece and the next
_MAX_VIEWS = 6  # between a scale and the product


@rewrite(MatMul)
def recover_attention(g: Rewriter, node: Node) -> Value | None:
    weights, v = node.inputs
    if v.data is not None or (found := _softmax_behind(g, weights)) is None:
        return None
    softmax, zero_nan = found
    chain = _ScoreChain(softmax.inputs[0])
    if not chain.trace(chain.end, _MAX_STEPS) or chain.product is None or not chain.is_private(g):
        return None
    q, keys = chain.product.producer.inputs
    if not (q.dtype is keys.dtype is v.dtype is node.output.dtype and q.dtype.is_float):
        return None
    batches = [value.shape[:-2] for value in (chain.end, *chain.values, node.output)]
    if {chain.end.dtype.wide, chain.product.dtype.wide} != {q.dtype.wide}:
        return None
    if len(set(map(dims.product, batches))) > 1:
        return None
    batch = max(batches, key=len)

    def adjust(scores: Value) -> Value:
        copies = {chain.values[0]: g.cast(scores, chain.values[0].dtype)}
        for value in chain.values[1:]:
            op, inputs = value.producer.op, value.producer.inputs
            operands = [copies.get(x) or _rebatched(g, x, value.shape[:-2], batch) for x in inputs]
            copies[value] = operands[0] if isinstance(op, Reshape) else g.emit(op, *operands)
        return g.cast(copies[chain.end], scores.dtype)

    q, k = (_rebatched(g, x, chain.product.shape[:-2], batch) for x in (q, g.move_axis(keys, -1, -2)))
    v = _rebatched(g, v, node.output.shape[:-2], batch)
    return reshaped(g, attend(g, q, k, v, adjust, zero_nan=zero_nan), node.output.shape)


def _softmax_behind(g: Rewriter, weights: Value) -> tuple[Node, bool] | None:
    """The softmax whose only use is `weights`, and whether its NaNs become zeros on the way."""
    value, zero_nan, reads = weights, False, 1
    for _ in range(_MAX_STEPS):
        node = value.producer
        if g.reads(value) > reads or value.dtype not in (weights.dtype, weights.dtype.wide):
            return None
        if node.op == Softmax(value.rank - 1):
            return node, zero_nan
        match operands_of(value, "select"):
            case test, zero, kept if operands_of(test, "isnan") == (kept,) and uniform(zero) == 0:
                if g.is_shared(test) or kept.type != value.type:
                    return None
                value, zero_nan, reads = kept, True, 2
            case _ if isinstance(node.op, Cast) or _only_rebatches(node):
                value, reads = node.inputs[0], 1
            case _:
                return None
    return None


@dataclass
class _ScoreChain:
    """The elementwise work that leads from a matrix product to `end`."""

    end: Value
    product: Value | None = None
    values: list[Value] = field(default_factory=list)  # from the product on, in an order to compute them
    seen: set[Value] = field(default_factory=set)

    def trace(self, value: Value, steps: int) -> bool:
        """Whether `value` depends on the product, which is the first suitable one that is met."""
        node = value.producer
        if value in self.seen or not steps or value.shape[-2:] != self.end.shape[-2:]:
            return value in self.values
        self.seen.add(value)
        if isinstance(node.op, MatMul) and self.product is None and node.inputs[1].data is None:
            self.product = value
        else:
            is_step = isinstance(node.op, Elementwise | Cast) or _only_rebatches(node)
            traced = [self.trace(operand, steps - 1) for operand in node.inputs if is_step]
            if not any(traced):
                return False
        self.values.append(value)
        return True

    def is_private(self, g: Rewriter) -> bool:
        reads = Counter([self.end, *(x for value in self.values for x in value.producer.inputs)])
        return all(g.reads(value) <= reads[value] for value in self.values)


def _only_rebatches(node: Node) -> bool:
    return isinstance(node.op, Reshape) and node.inputs[0].shape[-2:] == node.output.shape[-2:]


def _rebatched(g: Builder, x: Value, before: Shape, after: Shape) -> Value:
    return reshape_operand(g, x, (*before, *x.shape[-2:]), (*after, *x.shape[-2:]))


@rewrite(Attention)
def move_scales_to_scores(g: Rewriter, node: Node) -> Value | None:
    q, k, v, *operands = node.inputs
    (q, q_scale), (k, k_scale) = _unscaled(g, q, _MAX_VIEWS), _unscaled(g, k, _MAX_VIEWS)
    if (q, k) == node.inputs[:2]:
        return None

    def adjust(scores: Value) -> Value:
        return g.inline(node.op.adjust, [scores * (q_scale * k_scale), *operands])[0]

    return attend(g, q, k, v, adjust, zero_nan=node.op.zero_nan)


def _unscaled(g: Rewriter, value: Value, views: int) -> tuple[Value, float]:
    if g.is_shared(value):
        return value, 1.0
    if views and (viewed := input_of(value, View)):
        x, factor = _unscaled(g, viewed, views - 1)
        return (value if x is viewed else g.emit(value.producer.op, x)), factor
    return scaling(value) or (value, 1.0)


@rewrite(Attention)
def share_repeated_operands(g: Rewriter, node: Node) -> Value | None:
    """Keys and values that are repeated for a group of heads get an axis of size 1 for the group."""
    q, k, v, *operands = node.inputs
    before = after = node.output.shape[:-2]
    split = [x.producer.inputs[0] for x in (k, v) if x.shape[:-2] == before and _only_rebatches(x.producer)]
    are_split_alike = len(split) == 2 and split[0].shape[:-2] == split[1].shape[:-2]
    if are_split_alike and _unrepeated(split[0]) is not split[0]:
        after = split[0].shape[:-2]
        k, v = split
    k, v, *operands = _unrepeated(k), _unrepeated(v), *map(unbroadcast, operands)
    if (q, k, v, *operands) == node.inputs:
        return None
    rebatched = partial(_rebatched, g, before=before, after=after)
    q = g.broadcast(rebatched(q), (*after, *q.shape[-2:]))
    result = rebuild_attention(g, node.op, [q, k, v, *map(rebatched, operands)], rebatched)
    return reshaped(g, result, node.output.shape)


def rebuild_attention(
    g: Builder, op: Attention, inputs: Sequence[Value], refit: Callable[[Value], Value]
) -> Value:
    """The same attention on inputs of other shapes. `refit` gives its constants the shapes to match."""
    q, k, v, *operands = inputs

    def adjust(scores: Value) -> Value:
        copies = dict(zip(op.adjust.inputs, [scores, *operands], strict=True))
        for step in op.adjust.nodes:
            (result,) = g.copy(step, [copies[x] for x in step.inputs])
            copies[step.output] = result if step.inputs else refit(result)
        return copies[op.adjust.outputs[0]]

    return attend(g, q, k, v, adjust, zero_nan=op.zero_nan)


def _unrepeated(x: Value) -> Value:
    small = unbroadcast(x)
    return small if small.shape[-2:] == x.shape[-2:] else x


RULES = (recover_attention, move_scales_to_scores, share_repeated_operands)
