"""Layers that multiply bytes, and scale the exact sums to floats."""

from __future__ import annotations

from typing import Literal

from graphkiln.frontends.onnx.operators.integer_products import integer_matmul
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.frontends.onnx.operators.microsoft.attention import Heads, attend_projection, takes_heads
from graphkiln.frontends.onnx.operators.microsoft.layers import plus
from graphkiln.frontends.onnx.operators.quantisation import quantize, quantize_dynamically
from graphkiln.frontends.onnx.registry import NodeInfo
from graphkiln.ir import Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import broadcast_into, is_given, require_rank, scaled, transposed


def _scaled_sums(g: Builder, sums: Value, a_scale: Value, b_scale: Value) -> Value:
    factor = broadcast_into(g, g.widen(a_scale) * g.widen(b_scale), sums.shape)
    return g.cast(sums, factor.dtype) * factor


@microsoft("MatMulIntegerToFloat")
def integer_matmul_to_float(
    g: Builder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = integer_matmul(g, a, b, a_zero, b_zero)
    return g.cast(plus(g, _scaled_sums(g, sums, a_scale, b_scale), bias), a_scale.dtype)


@microsoft("DynamicQuantizeMatMul")
def dynamic_matmul(
    g: Builder, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = quantize_dynamically(g, a)
    return integer_matmul_to_float(g, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@microsoft("QGemm")
def quantized_gemm(
    g: Builder,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    sums = integer_matmul(g, transposed(g, a, transA), transposed(g, b, transB), a_zero, b_zero)
    y = _scaled_sums(g, plus(g, sums, c), scaled(g, a_scale, alpha), b_scale)
    return quantize(g, y, y_scale, y_zero) if is_given(y_scale) else y


@microsoft("QAttention")
@takes_heads
def quantized_attention(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    heads: Heads,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    node: NodeInfo,
) -> list[Value | None]:
    require_rank(x, 3)
    projected = integer_matmul_to_float(g, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return attend_projection(g, node, heads, projected, past, mask)
