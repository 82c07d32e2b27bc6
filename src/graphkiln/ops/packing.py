"""A padded batch with only some of its rows, laid end to end as if they were one sequence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.ir import Array, Bindings, DType, Graph, Op, TensorType, run_graph
from graphkiln.ops.elementwise import widened
from graphkiln.ops.shape_rules import common_dtype, common_shape, concrete

START, COUNT = range(2)  # the columns of `spans`


@dataclass(frozen=True)
class NumberRows(Op):
    """Numbers the rows that are true in a `[batch, positions]` tensor. It gives:

    total    [1]                     how many there are
    spans    [batch, 2]              the number of each sequence's first row, and how many it has
    sources  [2, batch * positions]  each row's sequence and position, and then zeros
    numbers  [batch, positions]      each position's row or, if it has none, its sequence's first
    order    [batch, positions]      the positions of each sequence's rows, and then zeros

    Every sequence gets at least one row. With `as_prefix`, so does each position before a true one.
    """

    as_prefix: bool

    def infer(self, needed: TensorType) -> tuple[TensorType, ...]:
        shapes = (1,), (needed.shape[0], 2), (2, needed.size), needed.shape, needed.shape
        return tuple(TensorType(DType.INT64, shape) for shape in shapes)

    def evaluate(self, needed: Array) -> tuple[Array, ...]:
        kept = np.logical_or.accumulate(needed[:, ::-1], 1)[:, ::-1] if self.as_prefix else needed.copy()
        kept[:, :1] |= ~kept.any(1, keepdims=True)
        counts = kept.sum(1)
        starts, places = np.cumsum(counts) - counts, np.cumsum(kept, 1) - 1
        sequences, positions = np.nonzero(kept)
        sources, order = np.zeros((2, kept.size), np.int64), np.zeros(kept.shape, np.int64)
        sources[:, : len(positions)] = sequences, positions
        order[sequences, places[kept]] = positions
        numbers = starts[:, None] + places * kept
        return np.array([len(positions)]), np.stack([starts, counts], 1), sources, numbers, order


@dataclass(frozen=True)
class PackedAttention(Op):
    """`PackedAttention(spans, q, k, v, *operands)`: an `Attention` within each sequence of a packed batch.

    Keys and values are `[1, ..., rows, features]`. With `packs_queries`, so are the queries and the result.
    `adjust` and its operands keep the shape of the padded batch, with a sequence's rows at its front.
    """

    adjust: Graph
    zero_nan: bool
    packs_queries: bool

    def infer(self, spans: TensorType, *operands: TensorType) -> TensorType:
        q, k, v = operands[:3]
        batch = common_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
        sequences = 1 if self.packs_queries else spans.shape[0]
        return TensorType(common_dtype(q, k, v), (sequences, *batch[1:], q.shape[-2], v.shape[-1]))

    def run(self, sizes: Bindings, inputs: Sequence[Any]) -> Array:
        spans, *tensors = inputs[:4]
        q, k, v = map(widened, tensors)
        adjust = self.with_sizes(sizes).adjust
        scores = np.zeros(concrete(adjust.inputs[0].shape), q.dtype)
        if not self.packs_queries:
            q = np.broadcast_to(q, (len(spans), *q.shape[1:]))
        result = np.zeros((len(q), *scores.shape[1:-2], q.shape[-2], v.shape[-1]), q.dtype)
        parts = []  # where each sequence lies in the queries, in the keys and in the scores
        for sequence, (start, count) in enumerate(spans):
            rows = np.s_[0, ..., start : start + count, :]
            own = np.s_[sequence, ..., : count if self.packs_queries else None, :count]
            parts.append((rows if self.packs_queries else np.s_[sequence, ...], rows, own))
        for queries, keys, own in parts:
            scores[own] = q[queries] @ k[keys].swapaxes(-1, -2)
        (scores,) = run_graph(adjust, [scores, *inputs[4:]])
        for queries, keys, own in parts:
            weights = np.exp(scores[own] - scores[own].max(-1, keepdims=True, initial=-np.inf))
            weights /= weights.sum(-1, keepdims=True)
            result[queries] = (np.nan_to_num(weights) if self.zero_nan else weights) @ v[keys]
        return result
