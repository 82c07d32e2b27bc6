"""GroupQueryAttention, which rotates its queries and keys, and keeps a cache of its own."""

from __future__ import annotations

from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.attention import fit_to_keys
from graphkiln.frontends.onnx.operators.microsoft import Flag, microsoft
from graphkiln.frontends.onnx.operators.microsoft.attention import cut
from graphkiln.frontends.onnx.operators.microsoft.caches import Coding, Granularity, Step, longest
from graphkiln.frontends.onnx.operators.microsoft.rotary import rotary_embedding_at
from graphkiln.frontends.onnx.operators.normalisation import rms_normalization
from graphkiln.frontends.onnx.sizes import one_size
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ir.dims import MAX_SIZE
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.attention import Scoring, join_heads, per_batch, split_heads
from graphkiln.ops.lowerings.operands import (
    broadcast_into,
    require_positive,
    require_rank,
    require_within,
)
from graphkiln.ops.shape_rules import with_item


@microsoft("GroupQueryAttention")
def group_query_attention(
    g: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    qk_output: Literal[0, 1, 2] = 0,
    sliding_window_cache: Flag = 0,
    k_quant_type: Granularity = "NONE",
    v_quant_type: Granularity = "NONE",
    kv_cache_bit_width: Literal[0, 4, 8] = 0,
) -> list[Value | None]:
    batch, queries, width = require_rank(query, 3, "the query")
    require_positive(num_heads=num_heads, kv_num_heads=kv_num_heads)
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    counts = num_heads, kv_num_heads, kv_num_heads
    if key is None or value is None:
        query, key, value = cut(g, query, [width // sum(counts) * count for count in counts])
    q, k, v = (split_heads(g, x, count) for x, count in zip((query, key, value), counts, strict=True))
    # A layer that shares another's cache has no keys of its own.
    new_rows = g.same_size(k.shape[2], v.shape[2], "the numbers of keys and values")
    g.require(
        dims.minimum(new_rows, 1) * queries, "==", new_rows, "{} keys for {} queries", new_rows, queries
    )
    k, v = (g.with_shape(x, (batch, kv_num_heads, new_rows, q.shape[3])) for x in (k, v))
    if (q_norm_weight is None) != (k_norm_weight is None):
        raise ModelError("q_norm_weight and k_norm_weight must be given together")
    if q_norm_weight and k_norm_weight:
        q, _ = rms_normalization(g, q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k, _ = rms_normalization(g, k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    total = one_size(g, total_length)
    lengths = g.flatten(per_batch(g, last_positions, batch, "seqlens_k")) + 1
    require_within(g, lengths, 1, MAX_SIZE, "a sequence's length, which is seqlens_k + 1,")
    asked, added = (g.full([batch], size, DType.INT64) for size in (queries, new_rows))
    if query_lengths:
        asked = g.flatten(per_batch(g, query_lengths, batch, "query_seqlens"))
        require_within(g, asked, 0, queries, "query_seqlens")
        added = g.apply("min", asked, new_rows)
    start, before = (g.apply("max", lengths - count, 0) for count in (asked, added))

    if do_rotary:
        if cosines is None or sines is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        if position_ids:
            at = _given_positions(
                g, position_ids, queries, 0 if query_lengths else dims.equal(total, queries)
            )
        else:
            at = _positions(g, start, queries, lengths if query_lengths else None)
        at = g.broadcast(at, (batch, queries))
        q, k = (
            rotary_embedding_at(
                g, x, g.narrow(at, 1, 0, x.shape[2]), cosines, sines, interleaved=rotary_interleaved
            )
            for x in (q, k)
        )

    past_rows = 0 if past_key is None else require_rank(past_key, 4, "past_key")[2]
    if sliding_window_cache:
        if qk_output:
            raise ModelError("qk_output cannot be combined with sliding_window_cache")
        step = Step.windowed(g, before, added, past_rows, local_window_size)
    else:
        step = Step.whole(g, before, added, past_rows, total)
    start, lengths = step.in_rows(start), step.in_rows(lengths)
    keys = longest(g, lengths)

    def cached(new: Value, past: Value | None, scale: Value | None, form: Granularity) -> tuple[Value, Value]:
        coding = Coding.of(g, new, past, scale, form, kv_cache_bit_width)
        read, present = step.apply(g, past, coding.encoded(g, new), keys)
        return coding.decoded(g, read, q), present

    k, present_key = cached(k, past_key, key_scale, k_quant_type)
    v, present_value = cached(v, past_value, value_scale, v_quant_type)

    last_seen = _positions(g, start, queries, lengths) if causal else lengths[:, None] - 1
    has_sink = head_sink is not None or smooth_softmax == 1
    row = g.iota(keys + has_sink) - int(has_sink)
    allowed = row <= last_seen[:, None, :, None]
    if local_window_size > 0:
        allowed &= _positions(g, start, queries)[:, None, :, None] - local_window_size < row
    biases = [_bias_by_row(g, attention_bias, step, lengths, keys)] if attention_bias else []
    if has_sink:
        # A sink takes a share of the softmax and gives nothing: it is one more key and value, of zeros.
        # It comes first, so that attention can still stop at each query's own position.
        k, v = (_after_zeros(g, x, 2) for x in (k, v))
        allowed |= row < 0
        biases = [_after_zeros(g, bias, 3) for bias in biases]
        if head_sink:
            biases.append(g.where(row >= 0, 0, broadcast_into(g, head_sink, (num_heads,))[:, None, None]))
    scoring = Scoring(scale or None, softcap, biases, [allowed], may_mask_all=local_window_size > 0)
    scores = None
    if qk_output:
        scores = g.narrow(g.where(allowed, scoring.scores(g, q, k, qk_output + 1), 0), 3, int(has_sink), keys)
        scores = fit_to_keys(g, scores, g.as_size(total), 0)
    return [join_heads(g, scoring.attend(g, q, k, v)), present_key, present_value, scores]


def _after_zeros(g: Builder, x: Value, axis: int) -> Value:
    return g.concat([g.full(with_item(x.shape, axis, 1), 0, x.dtype), x], axis)


def _positions(g: Builder, start: Value, queries: Dim, lengths: Value | None = None) -> Value:
    """`[batch, queries]`. With `lengths`, padding stays at the last position of its sequence."""
    positions = start[:, None] + g.iota(queries)
    return positions if lengths is None else g.apply("min", positions, lengths[:, None] - 1)


def _given_positions(g: Builder, position_ids: Value, queries: Dim, is_first_prompt: Dim) -> Value:
    """Every sequence of a first prompt counts on from the very first element, as in ONNX Runtime."""
    given = require_rank(position_ids, 2, "position_ids")[1]
    g.require(queries, "<=", given, "position_ids has {} positions for {} queries", given, queries)
    positions = g.cast(g.narrow(position_ids, 1, 0, queries), DType.INT64)
    first = g.gather(positions, 0, *[g.full(positions.shape, 0, DType.INT64)] * 2)  # an empty batch has none
    return g.where(g.constant(is_first_prompt, DType.BOOL), first + g.iota(queries), positions)


def _bias_by_row(g: Builder, bias: Value, step: Step, lengths: Value, keys: Dim) -> Value:
    """Its columns are positions in the sequence, and attention's are rows of the cache."""
    batch, heads, queries, width = require_rank(bias, 4, "attention_bias")
    if step.first_position is None:
        g.require(keys, "<=", width, "attention_bias covers {} keys of {}", width, keys)
        return g.narrow(bias, 3, 0, keys)
    require_within(g, lengths + step.first_position, 0, width, "the length that attention_bias must cover")
    # Only rows past the end of a shorter sequence, which are masked, lie beyond the last column.
    columns = g.apply("min", step.first_position[:, None, None, None] + g.iota(keys), width - 1)
    leading = (g.positions((batch, heads, queries, 1), axis) for axis in range(3))
    return g.gather(bias, 0, *leading, columns)
