"""Products, convolutions and pools, with a bias or an activation fused in, or with channels last."""

from __future__ import annotations

from collections.abc import Sequence

from graphkiln.frontends.onnx.operators import activations
from graphkiln.frontends.onnx.operators.convolution import conv
from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.operators.linear import gemm
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.frontends.onnx.operators.pooling import max_pool
from graphkiln.frontends.onnx.registry import NodeInfo
from graphkiln.ir import Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import broadcast_into, is_given, scaled, transposed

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
        constants = dict(zip(("alpha", "beta"), activation_params, strict=False))
        y = activations.by_name(activation)(g, y, **constants)
    return g.cast(y, x.dtype)


@microsoft("NhwcConv")
@takes_geometry
def channels_last_conv(
    g: Builder, x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, geometry: Geometry
) -> Value:
    y = conv(g, g.move_axis(x, -1, 1), g.move_axis(weights, -1, 1), bias, group=group, geometry=geometry)
    return g.move_axis(y, 1, -1)


@microsoft("NhwcMaxPool")
@takes_geometry
def channels_last_max_pool(
    g: Builder, x: Value, *, node: NodeInfo, ceil_mode: int = 0, geometry: Geometry
) -> Value:
    y = max_pool(g, g.move_axis(x, -1, 1), node=node, ceil_mode=ceil_mode, geometry=geometry)[0]
    return g.move_axis(y, 1, -1)
