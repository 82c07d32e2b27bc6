"""GroupQueryAttention, which keeps a cache of its own, and the rotary embedding that it can apply."""

from __future__ import annotations

from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.attention import fit_to_keys
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.frontends.onnx.operators.microsoft.attention import cut
from graphkiln.frontends.onnx.operators.normalisation import rms_normalization
from graphkiln.frontends.onnx.operators.rotary import rotary_embedding
from graphkiln.frontends.onnx.sizes import one_size, settled
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.attention import Scoring, join_heads, per_batch, split_heads, within_reach
from graphkiln.ops.lowerings.operands import broadcast_into, pad_axis, require_rank, require_within


@microsoft("RotaryEmbedding")
def rotary_embedding_at(
    g: Builder,
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Value:
    """ONNX Runtime ignores `scale` too."""
    span = rotary_embedding_dim or 2 * g.assume(require_rank(cosines, 2, "cos_cache")[1])
    if position_ids.rank < 2:  # only the first position is given
        position_ids = g.iota(x.shape[-2])[None] + g.cast(g.reshape(position_ids, ()), DType.INT64)
    heads = num_heads or g.assume(x.shape[-1]) // max(span, 1)
    cosines, sines = (table[:, : span // 2] for table in (cosines, sines))
    return rotary_embedding(
        g,
        x,
        cosines,
        sines,
        position_ids,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=span,
    )


def _cached(g: Builder, new: Value, past: Value | None, held: Value, capacity: Dim) -> Value:
    """A cache of `capacity` rows: those of `past` that each sequence holds, then `new`, then zeros."""
    batch, heads, count, features = new.shape
    row = g.iota(capacity)[:, None] - held
    sequence, head = (g.positions((batch, heads, 1), axis) for axis in (0, 1))
    placed = g.gather(new, 0, sequence, head, g.clip(row[..., 0], 0, count - 1))
    cache = g.where(row < count, placed, 0)
    if past is None:
        return cache
    past = g.with_shape(
        past, (batch, heads, past.shape[2], features), "the sizes of the past and the new keys"
    )
    return g.where(row < 0, pad_axis(g, past, 2, 0, capacity - past.shape[2]), cache)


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
    sliding_window_cache: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Value | None]:
    batch, queries, width = require_rank(query, 3, "the query")
    counts = num_heads, kv_num_heads, kv_num_heads
    if key is None or value is None:
        query, key, value = cut(g, query, [width // sum(counts) * count for count in counts])
    q, k, v = (split_heads(g, x, count) for x, count in zip((query, key, value), counts, strict=True))
    if q_norm_weight and k_norm_weight:
        q, _ = rms_normalization(g, q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k, _ = rms_normalization(g, k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    past_length = 0 if past_key is None else require_rank(past_key, 4, "past_key")[2]
    keys = settled(g, dims.maximum(one_size(g, total_length), past_length))
    totals = per_batch(g, last_positions, batch, "seqlens_k") + 1
    require_within(g, totals, 1, keys, "a sequence's length, which is seqlens_k + 1,")
    added = per_batch(g, query_lengths, batch, "query_seqlens") if query_lengths else queries
    held = g.apply("max", totals - added, 0)
    require_within(g, held, 0, past_length, "the number of past keys that seqlens_k implies")

    if do_rotary:
        if cosines is None or sines is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        at = position_ids or held[:, 0, 0] + g.iota(queries)
        q, k = (rotary_embedding_at(g, x, at, cosines, sines, interleaved=rotary_interleaved) for x in (q, k))
    present = k, v = _cached(g, k, past_key, held, keys), _cached(g, v, past_value, held, keys)

    left = local_window_size - 1 if local_window_size > 0 else -1
    allowed = [g.iota(keys) < totals, *within_reach(g, queries, keys, held, left, 0 if causal else -1)]
    biases = [] if attention_bias is None else [fit_to_keys(g, attention_bias, keys, 0)]
    if head_sink or smooth_softmax == 1:
        # A sink takes a share of the softmax and gives nothing: it is one more key and value, of zeros.
        k, v = (pad_axis(g, x, 2, 0, 1) for x in (k, v))
        allowed = [fit_to_keys(g, mask, keys + 1, True) for mask in allowed]
        biases = [fit_to_keys(g, bias, keys + 1, 0) for bias in biases]
        if head_sink:
            sinks = broadcast_into(g, head_sink, (num_heads,))[:, None, None]
            biases.append(g.where(g.iota(keys + 1) < keys, 0, sinks))
    scoring = Scoring(scale or None, softcap, biases, allowed, may_mask_all=left >= 0)
    scores = g.narrow(scoring.scores(g, q, k, qk_output + 1), 3, 0, keys) if qk_output else None
    return [join_heads(g, scoring.attend(g, q, k, v)), *present, scores]
