"""Attention. Heads are `[batch, heads, positions, features]`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.lowering import Subgraph
from graphkiln.frontends.onnx.operators.operands import broadcast_into, pad_axis, require_rank, transposed
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import usually
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import Dim, DType, Operand, Value
from graphkiln.ops import Builder, Softmax, attend


def split_heads(g: Builder, x: Value, heads: int) -> Value:
    """From `[batch, positions, heads * features]`, unless `x` is split already."""
    if x.rank == 4:
        return x
    batch, positions, width = require_rank(x, 3)
    if heads < 1:
        raise ModelError("an input of rank 3 needs a positive number of heads")
    g.require(width % heads, "==", 0, "a width of {} does not divide into {} heads", width, heads)
    return g.move_axis(g.reshape(x, (batch, positions, heads, width // heads)), 2, 1)


def join_heads(g: Builder, x: Value) -> Value:
    batch, heads, positions, features = x.shape
    return g.reshape(g.move_axis(x, 1, 2), (batch, positions, heads * features))


def after_past(g: Builder, x: Value, past: Value | None) -> Value:
    return x if past is None else g.concat([past, x], 2)


def fit_to_keys(g: Builder, mask: Value, keys: Dim, fill: Operand) -> Value:
    """A mask, padded or cropped along its last axis."""
    width = mask.shape[-1]
    if usually(g, keys, width):
        return g.narrow(mask, -1, 0, keys)
    return pad_axis(g, mask, -1, 0, keys - width, fill)


def within_reach(g: Builder, queries: Dim, keys: Dim, offset: Operand, left: int, right: int) -> list[Value]:
    """Query `i` is at position `i + offset`, and sees so far to each side. A negative reach has no end."""
    at, key = g.iota(queries)[:, None] + offset, g.iota(keys)
    conditions = []
    if left >= 0:
        conditions.append(at - left <= key)
    if right >= 0:
        conditions.append(key <= at + right)
    return conditions


def per_batch(g: Builder, x: Value, batch: Dim, what: str) -> Value:
    """A vector of integers, to broadcast against scores."""
    x = g.with_shape(g.flatten(x), [batch], f"the length of {what} and the batch")
    return g.cast(x, DType.INT64)[:, None, None, None]


def _agreeing(g: Builder, q: Value, k: Value, v: Value) -> tuple[Value, Value, Value]:
    """Checked against each other, and typed so that equal sizes are the same dimension."""
    batch, heads, _, features = require_rank(q, 4, "the queries")
    _, groups, keys, _ = require_rank(k, 4, "the keys")
    groups, heads = g.assume(groups), g.assume(heads)
    if groups < 1 or heads % groups:
        raise ModelError(f"{heads} query heads cannot share {groups} key heads")
    features = g.assume(features)
    q = g.with_shape(q, (batch, heads, q.shape[2], features))
    k = g.with_shape(k, (batch, groups, keys, features), "the sizes of the keys and the queries")
    v = g.with_shape(v, (batch, groups, keys, v.shape[-1]), "the sizes of the values and the keys")
    return q, k, g.cast(v, q.dtype)


def _repeat_heads(g: Builder, x: Value, heads: Dim) -> Value:
    batch, groups, *rest = x.shape
    repeated = g.broadcast(x[:, :, None], (batch, groups, heads // groups, *rest))
    return g.reshape(repeated, (batch, heads, *rest))


@dataclass(frozen=True)
class Scoring:
    """What is done to the scores, in this order. Tensors broadcast to `[batch, heads, queries, keys]`."""

    scale: float | None = None
    softcap: float = 0.0
    biases: Sequence[Value] = ()
    allowed: Sequence[Value] = ()
    may_mask_all: bool = False  # a query that sees no key then gives zeros

    def attend(self, g: Builder, q: Value, k: Value, v: Value) -> Value:
        q, k, v = _agreeing(g, q, k, v)
        (batch, heads, queries, _), (_, groups, keys, features) = q.shape, v.shape

        def grouped(x: Value) -> Value:
            """Query heads that share a key head get an axis of their own, along which keys broadcast."""
            if heads == groups:
                return x
            split = (groups, x.shape[1] // groups) if x.shape[1] != 1 else (1, 1)
            return g.reshape(x, (x.shape[0], *split, *x.shape[2:]))

        def adjust(scores: Value) -> Value:
            shape = batch, heads, queries, keys
            return self._stages(g, scores, q, lambda x: grouped(broadcast_into(g, x, shape)))[-1]

        y = attend(g, grouped(q), grouped(k), grouped(v), adjust, zero_nan=self.may_mask_all)
        return g.reshape(y, (batch, heads, queries, features))

    def scores(self, g: Builder, q: Value, k: Value, stage: int) -> Value:
        """For a node that gives them as an output: scaled, capped, masked, or after the softmax."""
        q, k, _ = _agreeing(g, q, k, k)
        product = g.matmul(q, transposed(g, _repeat_heads(g, k, q.shape[1])), q.dtype.wide)
        stages = self._stages(g, product, q, lambda x: broadcast_into(g, x, product.shape))
        weights = g.emit(Softmax(3), stages[-1])
        if self.may_mask_all:
            weights = g.where(g.apply("isnan", weights), 0, weights)
        return g.cast([*stages, weights][stage], q.dtype)

    def scaled(self, g: Builder, scores: Value, q: Value) -> Value:
        return scores * (max(g.assume(q.shape[-1]), 1) ** -0.5 if self.scale is None else self.scale)

    def _stages(self, g: Builder, scores: Value, q: Value, fit: Callable[[Value], Value]) -> list[Value]:
        scaled = self.scaled(g, scores, q)
        capped = g.apply("tanh", scaled / self.softcap) * self.softcap if self.softcap > 0 else scaled
        masked = sum((fit(g.cast(bias, scores.dtype)) for bias in self.biases), capped)
        if self.allowed:
            masked = g.where(reduce(operator.and_, map(fit, self.allowed)), masked, -math.inf)
        return [scaled, capped, masked]


@importer("Attention")
def attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    node: NodeInfo,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> list[Value | None]:
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    q = split_heads(g, query, q_num_heads)
    k = after_past(g, split_heads(g, key, kv_num_heads), past_key)
    v = after_past(g, split_heads(g, value, kv_num_heads), past_value)
    (batch, _, queries, _), keys = q.shape, k.shape[2]

    biases: list[Value] = []
    allowed = []
    offset: Operand = 0 if past_key is None else past_key.shape[2]
    if key_counts is not None:
        counts = per_batch(g, key_counts, batch, "nonpad_kv_seqlen")
        allowed.append(g.iota(keys) < counts)
        offset = counts - queries if past_key is None else offset
    allowed += within_reach(g, queries, keys, offset, left_window_size, 0 if is_causal else right_window_size)
    if mask is not None:
        is_truth = mask.dtype is DType.BOOL
        mask = mask if is_truth else g.cast(mask, q.dtype)
        # From opset 24 a short mask hides the keys past its end. Before, it could only broadcast.
        if mask.rank and node.opset >= 24:
            g.require(mask.shape[-1], "<=", keys, "the mask covers {} keys of {}", mask.shape[-1], keys)
            mask = fit_to_keys(g, mask, keys, False if is_truth else -math.inf)
        (allowed if is_truth else biases).append(mask)

    may_mask_all = mask is not None or key_counts is not None or left_window_size >= 0
    scoring = Scoring(scale, softcap, biases, allowed, may_mask_all)
    y = scoring.attend(g, q, k, v)
    scores = scoring.scores(g, q, k, qk_matmul_output_mode) if any(node.outputs[3:]) else None
    return [y if query.rank == 4 else join_heads(g, y), k, v, scores]


@importer("FlexAttention", domain="ai.onnx.preview")
def flexible_attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Value:
    q, k, v = _agreeing(g, q, k, v)
    k, v = (_repeat_heads(g, x, q.shape[1]) for x in (k, v))
    precision = element_type(softmax_precision) if softmax_precision else q.dtype.wide

    def modified(modifier: Subgraph | None, x: Value) -> Value:
        if modifier is None:
            return x
        (result,) = modifier(g.cast(x, precision))
        return g.cast(g.with_shape(result, x.shape, "the sizes of a modifier's input and output"), x.dtype)

    def adjust(scores: Value) -> Value:
        return modified(score_mod, Scoring(scale).scaled(g, scores, q))

    if prob_mod is None:
        return attend(g, q, k, v, adjust)
    weights = g.emit(Softmax(3), adjust(g.matmul(q, transposed(g, k), q.dtype.wide)))
    return g.matmul(modified(prob_mod, weights), v, q.dtype)
