"""Normalisations, with the sums and embeddings before them fused in."""

from __future__ import annotations

from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators import activations
from graphkiln.frontends.onnx.operators.microsoft import Flag, microsoft
from graphkiln.frontends.onnx.operators.microsoft.layers import plus
from graphkiln.frontends.onnx.operators.normalisation import group_normalization, normalize_layer
from graphkiln.frontends.onnx.registry import NodeInfo
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import require_rank


@microsoft("GroupNorm")
def group_norm(
    g: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    groups: int,
    activation: Flag,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    axis = -1 if channels_last else 1
    channels_first = g.move_axis(g.widen(x), axis, 1)
    y = group_normalization(g, channels_first, gamma, beta, num_groups=groups, epsilon=epsilon)
    return g.cast(g.move_axis(activations.swish(g, y) if activation else y, 1, axis), x.dtype)


@microsoft("SkipGroupNorm")
def skip_group_norm(
    g: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    groups: int,
    activation: Flag,
    channels_last: Literal[1] = 1,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    total = plus(g, x, skip[:, None, None] if skip.rank == 2 else skip, bias)
    y = group_norm(g, total, gamma, beta, groups=groups, activation=activation, epsilon=epsilon)
    return g.cast(y, x.dtype), g.cast(total, x.dtype)


@microsoft("SkipLayerNormalization")
def skip_layer_norm(
    g: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    node: NodeInfo,
    epsilon: float = 1e-12,
) -> list[Value]:
    total, centred = plus(g, x, bias, skip), "Simplified" not in node.operator
    y, *statistics = normalize_layer(g, total, gamma, beta, -1, epsilon, centred=centred)
    return [
        g.cast(y, x.dtype),
        *(g.cast(value, DType.FLOAT32) for value in statistics),
        g.cast(total, x.dtype),
    ]


@microsoft("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    g: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    node: NodeInfo,
    epsilon: float = 1e-12,
) -> list[Value]:
    return skip_layer_norm(g, x, skip, gamma, None, bias, node=node, epsilon=epsilon)


@microsoft("EmbedLayerNormalization")
def embed_layer_norm(
    g: Builder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    batch, length = require_rank(ids, 2, "input_ids")
    if (segment_ids is None) != (segments is None):
        raise ModelError("segment_ids and segment_embedding must be given together")
    total = plus(
        g,
        g.gather(words, 0, ids),
        g.gather(positions, 0, position_ids or g.iota(length)),
        segments and segment_ids and g.gather(segments, 0, segment_ids),
    )
    y, _, _ = normalize_layer(g, total, gamma, beta, -1, epsilon, centred=True)
    if mask is None:
        counts = g.full([batch], 0, DType.INT32)
    else:
        mask = g.with_shape(mask, ids.shape, "the sizes of the mask and input_ids")
        counts = g.reduce("add", g.cast(g.apply("eq", mask, 1), DType.INT32), [1])[:, 0]
    return [g.cast(y, words.dtype), counts, g.cast(total, words.dtype)]
