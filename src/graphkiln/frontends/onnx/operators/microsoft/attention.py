"""Attention and the forms of MultiHeadAttention. They land on the same composite as the standard operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.attribute_groups import grouping
from graphkiln.frontends.onnx.operators.microsoft import Flag, microsoft
from graphkiln.frontends.onnx.operators.microsoft.layers import plus
from graphkiln.frontends.onnx.operators.splitting import split_into
from graphkiln.frontends.onnx.registry import NodeInfo
from graphkiln.frontends.onnx.sizes import one_size, settled, usually
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.cache import AppendRows
from graphkiln.ops.lowerings.attention import (
    Scoring,
    after_past,
    join_heads,
    per_batch,
    split_heads,
    within_reach,
)
from graphkiln.ops.lowerings.operands import is_given, require_rank
from graphkiln.ops.shape_rules import with_item


def cut(g: Builder, x: Value, widths: Sequence[Dim]) -> list[Value]:
    """Consecutive parts of the last axis."""
    return split_into(g, x, -1, widths, "the widths of the parts and of the tensor that packs them")


def _unmasked(g: Builder, mask: Value, batch: Dim, keys: Dim) -> Value:
    """From a flag for each key, or for each query and key, or from where each sequence ends and starts."""
    if mask.rank in (2, 3):
        return (mask > 0)[:, None] if mask.rank == 3 else (mask > 0)[:, None, None]
    (length,) = require_rank(mask, 1, "a mask that is not of rank 2 or 3")
    if usually(g, length, batch) or dims.is_late(length - batch):
        return g.iota(keys) < per_batch(g, mask, batch, "the mask")
    ends, starts = (per_batch(g, half, batch, "the mask") for half in cut(g, mask, [batch, batch]))
    return (g.iota(keys) < ends) & (starts <= g.iota(keys))


@dataclass(frozen=True, kw_only=True)
class Heads:
    """The attributes that Attention, QAttention and MultiHeadAttention share."""

    num_heads: int
    unidirectional: int = 0
    mask_filter_value: float = -10000.0
    scale: float = 0.0

    def scoring(
        self, g: Builder, q: Value, k: Value, held: Dim, mask: Value | None, bias: Value | None
    ) -> Scoring:
        (batch, _, queries, _), keys = q.shape, k.shape[2]
        biases = [] if bias is None else [bias]
        if mask is not None:
            penalty = g.constant(self.mask_filter_value, q.dtype.wide)
            biases.append(g.where(_unmasked(g, mask, batch, keys), 0, penalty))
        # A lone query sees every key, even those of another sequence.
        offset = held + keys * dims.equal(queries, 1)
        allowed = within_reach(g, queries, keys, offset, -1, 0 if self.unidirectional else -1)
        return Scoring(self.scale or None, 0, biases, allowed)


takes_heads = grouping("heads", Heads)


@microsoft("Attention")
@takes_heads
def projected_attention(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    node: NodeInfo,
    heads: Heads,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> list[Value | None]:
    require_rank(x, 3)
    if len(qkv_hidden_sizes) not in (0, 3):
        raise ModelError(f"qkv_hidden_sizes needs 3 values, not {len(qkv_hidden_sizes)}")
    projected = g.cast(plus(g, g.matmul(x, weights, x.dtype.wide), bias), x.dtype)
    return attend_projection(g, node, heads, projected, past, mask, attention_bias, qkv_hidden_sizes)


def attend_projection(
    g: Builder,
    node: NodeInfo,
    heads: Heads,
    projected: Value,
    past: Value | None,
    mask: Value | None,
    bias: Value | None = None,
    widths: Sequence[Dim] = (),
) -> list[Value | None]:
    """For queries, keys and values that lie side by side, by default in equal widths."""
    widths = widths or [projected.shape[-1] // 3] * 3
    q, k, v = (split_heads(g, part, heads.num_heads) for part in cut(g, projected, widths))
    if past is not None:
        g.same_size(require_rank(past, 5, "past")[0], 2, "the first axis of past and a pair")
        k, v = after_past(g, k, past[0]), after_past(g, v, past[1])
    y = heads.scoring(g, q, k, 0 if past is None else past.shape[-2], mask, bias).attend(g, q, k, v)
    return [join_heads(g, y), g.stack([k, v], 0) if any(node.outputs[1:]) else None]


def _unpacked_heads(g: Builder, x: Value, count: int) -> list[Value]:
    """An input of rank 5 holds two or three tensors, as `[batch, positions, heads, tensors, features]`."""
    if x.rank != 5:
        return [split_heads(g, x, count)]
    return [g.move_axis(x[:, :, :, part], 2, 1) for part in range(g.assume(x.shape[3]))]


@microsoft("MultiHeadAttention")
@takes_heads
def multi_head_attention(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beam_sources: Value | None = None,
    *,
    node: NodeInfo,
    heads: Heads,
) -> list[Value | None]:
    parts = [part for x in (query, key, value) if x for part in _unpacked_heads(g, x, heads.num_heads)]
    if len(parts) != 3:
        raise ModelError("the inputs must hold queries, keys and values")
    if is_given(bias):
        biases = cut(g, bias, [x.shape[1] * x.shape[3] for x in parts])
        for at in range(1 if key is not None and key.rank == 4 else 3):  # keys of rank 4 have theirs already
            parts[at] = parts[at] + g.reshape(biases[at], (parts[at].shape[1], 1, parts[at].shape[3]))
    q, k, v = parts
    if past_key is None or past_value is None or past_length is None:
        held = 0 if past_key is None else past_key.shape[2]
        present = k, v = after_past(g, k, past_key), after_past(g, v, past_value)
    else:  # the past is a buffer with room for the new rows
        held = settled(g, one_size(g, past_length))
        keys = held + k.shape[2]
        present = _written(g, past_key, k, held), _written(g, past_value, v, held)
        k, v = (_along_beams(g, g.narrow(x, 2, 0, keys), beam_sources, held) for x in present)
    scoring = heads.scoring(g, q, k, held, mask, attention_bias)
    scores = scoring.scores(g, q, k, 2) if any(node.outputs[3:]) else None
    return [join_heads(g, scoring.attend(g, q, k, v)), *present, scores]


def _written(g: Builder, buffer: Value, new: Value, first: Dim) -> Value:
    room, end = require_rank(buffer, 4, "the past")[2], first + new.shape[2]
    g.require(end, "<=", room, "past_sequence_length implies {} keys, but there is room for {}", end, room)
    buffer = g.with_shape(buffer, with_item(new.shape, 2, room), "the sizes of the past and the new keys")
    counts = (g.full(new.shape[:1], count, DType.INT64) for count in (first, new.shape[2]))
    return g.emit(AppendRows(room, keeps_rest=True), buffer, new, *counts)


def _along_beams(g: Builder, x: Value, sources: Value | None, held: Dim) -> Value:
    """In a beam search, each of a sequence's `held` past rows lies with the beam that `sources` names."""
    if sources is None:
        return x
    (batch, heads, keys, _), (_, beams, length) = x.shape, require_rank(sources, 3, "cache_indirection")
    g.require(keys, "<=", length, "cache_indirection covers {} keys of {}", length, keys)
    sources = g.cast(g.narrow(g.reshape(sources, (batch, 1, length)), 2, 0, keys), DType.INT64)
    sequence, head, row = (g.positions((batch, heads, keys), axis) for axis in range(3))
    owner = g.where(row < held, sequence / beams * beams + sources, sequence)
    return g.gather(x, 0, owner, head, row)


@microsoft("DecoderMaskedMultiHeadAttention")
@takes_heads
def attention_of_one_token(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beam_width: Value | None = None,  # the shape of `beam_sources` has it too
    beam_sources: Value | None = None,
    bias: Value | None = None,
    *,
    node: NodeInfo,
    heads: Heads,
    past_present_share_buffer: Flag = 0,
    output_qk: Flag = 0,
) -> list[Value | None]:
    if key is None and value is None:
        query, key, value = cut(g, query, [query.shape[-1] // 3] * 3)
    past = past_key, past_value, past_length if past_present_share_buffer else None, beam_sources
    return multi_head_attention(
        g, query, key, value, bias, mask, attention_bias, *past, node=node, **vars(heads)
    )
