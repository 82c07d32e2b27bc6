"""Attention, whatever is done to its scores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.ir import Graph, TensorType, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.elementwise import Cast, Elementwise
from graphkiln.ops.normalisation import Softmax
from graphkiln.ops.shape_rules import common_dtype, common_shape

_MAX_FEATURES = 512  # the queries and sums of a panel then still fit a CPU's second cache easily


@dataclass(frozen=True)
class Attention(Composite):
    """`softmax(adjust(q @ transposed k, *operands)) @ v`, over `[..., positions, features]` of equal rank.

    Leading axes of size 1 broadcast, which is how heads share keys. `adjust` holds only `Elementwise`,
    `Cast`, `Constant` and `Sizes` nodes: scales, masks, biases and caps, in any order. It maps scores of
    type `q.dtype.wide` to scores of the same type and shape. With `zero_nan`, a row of weights that softmax
    makes NaN (as it does when every key is masked) counts as zeros.
    """

    adjust: Graph
    zero_nan: bool = False

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *operands: TensorType) -> TensorType:
        dtype = common_dtype(q, k, v)
        batch = common_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
        scores = TensorType(dtype.wide, (*batch, q.shape[-2], k.shape[-2]))
        if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or not dtype.is_float:
            raise ModelError(f"queries {q}, keys {k} and values {v} do not agree")
        if {self.adjust.inputs[0].type, self.adjust.outputs[0].type} != {scores}:
            raise ModelError(f"the scores must stay {scores}")
        return TensorType(dtype, (*batch, q.shape[-2], v.shape[-1]))

    def decompose(self, g: Builder, q: Value, k: Value, v: Value, *operands: Value) -> Value:
        scores = g.matmul(q, g.move_axis(k, -1, -2), q.dtype.wide)
        (scores,) = g.inline(self.adjust, [g.broadcast(scores, self.adjust.inputs[0].shape), *operands])
        return _weigh(g, scores, v, self.zero_nan)


def fits_kernel(q: Value, k: Value, v: Value) -> bool:
    """Whether the heads are narrow enough for the cpu target's fused kernel."""
    return all(isinstance(size := x.shape[-1], int) and 0 < size <= _MAX_FEATURES for x in (q, k, v))


def attend(
    g: Builder, q: Value, k: Value, v: Value, adjust: Callable[[Value], Value], *, zero_nan: bool = False
) -> Value:
    """Build an `Attention`. `adjust(scores)` may read outer values, and do anything to those.

    If it does more than elementwise work to the scores themselves, the result is built from primitives.
    Passing a mask through `g.broadcast(mask, scores.shape)` keeps its sizes from calling for that.
    """
    batch = common_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    with g.subgraph() as scope:
        scores = g.input(TensorType(q.dtype.wide, (*batch, q.shape[-2], k.shape[-2])))
        adjusted = adjust(scores)
    traced, scope.nodes, from_scores = scope.nodes, [], {scores}
    for node in traced:
        if from_scores.isdisjoint(node.inputs):
            g.scopes[-1].nodes.append(node)
        else:
            scope.nodes.append(node)
            from_scores.update(node.outputs)
    if adjusted.type != scores.type or not all(isinstance(n.op, Elementwise | Cast) for n in scope.nodes):
        product = g.matmul(q, g.move_axis(k, -1, -2), scores.dtype)
        return _weigh(g, adjust(g.broadcast(product, scores.shape)), v, zero_nan)
    operands = scope.captures([adjusted])
    return g.emit(Attention(scope.close([adjusted], operands), zero_nan), q, k, v, *operands)


def _weigh(g: Builder, scores: Value, v: Value, zero_nan: bool) -> Value:
    weights = g.emit(Softmax(scores.rank - 1), scores)
    if zero_nan:
        weights = g.where(g.apply("isnan", weights), 0, weights)
    return g.matmul(weights, v, v.dtype)
