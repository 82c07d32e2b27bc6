"""Attention. Heads are `[batch, heads, positions, features]`."""

from __future__ import annotations

import math
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.lowering import Subgraph
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import usually
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import Dim, DType, Operand, Value
from graphkiln.ops import Builder, Softmax, attend
from graphkiln.ops.lowerings.attention import (
    Scoring,
    after_past,
    agreeing,
    join_heads,
    per_batch,
    repeat_heads,
    split_heads,
    within_reach,
)
from graphkiln.ops.lowerings.operands import pad_axis, transposed


def fit_to_keys(g: Builder, mask: Value, keys: Dim, fill: Operand) -> Value:
    """A mask, padded or cropped along its last axis."""
    width = mask.shape[-1]
    if usually(g, keys, width):
        return g.narrow(mask, -1, 0, keys)
    return pad_axis(g, mask, -1, 0, keys - width, fill)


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
    q, k, v = agreeing(g, q, k, v)
    k, v = (repeat_heads(g, x, q.shape[1]) for x in (k, v))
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
