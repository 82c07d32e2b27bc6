"""Attention, whatever is done to its scores."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.ir import Graph, TensorType, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.normalisation import Softmax
from graphkiln.ops.rules import common_dtype, common_shape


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
        weights = g.emit(Softmax(scores.rank - 1), scores)
        if self.zero_nan:
            weights = g.where(g.apply("isnan", weights), 0, weights)
        return g.matmul(weights, v, q.dtype)
