"""ONNX Runtime's fused layers, taken apart again so that they get the kernels of the standard forms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators import activations
from graphkiln.frontends.onnx.operators.convolution import conv
from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.operators.linear import gemm, scaled, transposed
from graphkiln.frontends.onnx.operators.normalisation import group_normalization, normalize_layer
from graphkiln.frontends.onnx.operators.operands import broadcast_into, is_given, require_rank
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder

microsoft = partial(importer, domain="com.microsoft")

Flag: TypeAlias = Literal[0, 1]

microsoft("Gelu")(activations.gelu)


def plus(g: Builder, x: Value, *terms: Value | None) -> Value:
    """The sum, not rounded to a narrow type, of `x` and the terms that are given."""
    total = g.widen(x)
    for term in filter(is_given, terms):
        total = total + broadcast_into(g, g.widen(term), x.shape)
    return total


@microsoft("BiasGelu", "FastGelu")
def biased_gelu(g: Builder, x: Value, bias: Value | None = None, *, node: NodeInfo) -> Value:
    return g.cast(g.apply("gelu" if node.operator == "BiasGelu" else "gelu_tanh", plus(g, x, bias)), x.dtype)


@microsoft("QuickGelu")
def quick_gelu(g: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(g, x, alpha=alpha)


@microsoft("BiasSplitGelu")
def split_gelu(g: Builder, x: Value, bias: Value) -> Value:
    halves = g.reshape(plus(g, x, bias), (*x.shape[:-1], 2, x.shape[-1] // 2))
    return g.cast(halves[..., 0, :] * g.apply("gelu", halves[..., 1, :]), x.dtype)


@microsoft("BiasAdd")
def bias_add(g: Builder, x: Value, bias: Value, skip: Value) -> Value:
    return g.cast(plus(g, x, bias, skip), x.dtype)


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    g: Builder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    left = transposed(g, g.move_axis(a, 0, -2) if transBatchA else a, transA)
    right = transposed(g, g.move_axis(b, 0, -2) if transBatchB else b, transB)
    return g.cast(scaled(g, g.matmul(left, right, a.dtype.wide), alpha), a.dtype)


@microsoft("FusedGemm")
def fused_gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = gemm(g, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    constants = {name: value for name, value in given.items() if value is not None}
    return activations.by_name(activation)(g, y, **constants) if activation else y


@microsoft("FusedConv")
@takes_geometry
def fused_conv(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    geometry: Geometry,
) -> Value:
    y = plus(g, conv(g, x, weights, bias, group=group, geometry=geometry), residual)
    if activation == "Clip":
        y = g.clip(y, *activation_params)
    elif activation:
        y = activations.by_name(activation)(
            g, y, **dict(zip(("alpha", "beta"), activation_params, strict=False))
        )
    return g.cast(y, x.dtype)


@microsoft("NhwcConv")
@takes_geometry
def channels_last_conv(
    g: Builder, x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, geometry: Geometry
) -> Value:
    y = conv(g, g.move_axis(x, -1, 1), g.move_axis(weights, -1, 1), bias, group=group, geometry=geometry)
    return g.move_axis(y, 1, -1)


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
    y = group_normalization(
        g, g.move_axis(g.widen(x), axis, 1), gamma, beta, num_groups=groups, epsilon=epsilon
    )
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
