"""ONNX Runtime's quantised operators, spelled as the standard ones so that they get the same kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.operators.linear import scaled, transposed
from graphkiln.frontends.onnx.operators.microsoft_attention import attend_projection
from graphkiln.frontends.onnx.operators.microsoft_layers import Flag, microsoft, plus
from graphkiln.frontends.onnx.operators.operands import broadcast_into, is_given, require_rank
from graphkiln.frontends.onnx.operators.pooling import average_pool, global_average_pool
from graphkiln.frontends.onnx.operators.quantisation import (
    dequantize,
    integer_matmul,
    quantize,
    quantize_dynamically,
)
from graphkiln.frontends.onnx.registry import NodeInfo
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder, Softmax
from graphkiln.ops.rules import normal_axes, normal_axis, with_item

_UNPACKED = {2: DType.UINT2, 4: DType.UINT4}


def _unpacked(g: Builder, x: Value, bits: int, length: Dim) -> Value:
    """The first `length` integers that the bytes of the last axis hold, low bits first."""
    if x.dtype is not DType.UINT8:
        raise ModelError(f"packed integers must be uint8, not {x.dtype}")
    places, mask = np.arange(0, 8, bits, dtype=np.uint8), 2**bits - 1
    shape, dtype = (*x.shape[:-1], x.shape[-1] * len(places)), _UNPACKED.get(bits, DType.UINT8)
    g.require(
        length, "<=", shape[-1], "{} packed integers were expected, but there are {}", length, shape[-1]
    )
    if x.data is None:
        codes = g.cast(g.apply("shr", x[..., None], g.constant(places)) & mask, dtype)
    else:  # folding would refuse to grow a weight
        codes = g.constant(np.stack([x.data >> place & mask for place in places], -1).view(dtype.numpy))
    return g.narrow(g.reshape(codes, shape), -1, 0, length)


def _require_positive(**attributes: int) -> None:
    for name, value in attributes.items():
        if value < 1:
            raise ModelError(f"{name} is {value}, but must be positive")


@microsoft("MatMulNBits")
def matmul_n_bits(
    g: Builder,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,  # allows less precision, and does not ask for it
    weight_prepacked: Literal[0] = 0,
) -> Value:
    _require_positive(K=K, N=N, block_size=block_size)
    if b.tensor.size == 0:
        return g.cast(plus(g, g.full((*a.shape[:-1], N), 0, a.dtype), bias), a.dtype)
    blocks = -(-K // block_size)
    codes = _unpacked(g, g.reshape(b, (N, blocks * block_size * bits // 8)), bits, K)
    scales = g.reshape(scales, (N, blocks))
    if not is_given(zero_points):
        zeros = g.constant(2 ** (bits - 1), codes.dtype)
    elif zero_points.dtype.is_float:
        zeros = g.reshape(zero_points, (N, blocks))
    else:
        zeros = _unpacked(g, g.reshape(zero_points, (N, -(-blocks * bits // 8))), bits, blocks)
    if is_given(groups):
        owners, block_size = g.with_shape(groups, [K], "the length of g_idx and K"), 1
        scales, zeros = (g.gather(x, 1, owners) if x.rank else x for x in (scales, zeros))
    weights = dequantize(g, codes, g.widen(scales), zeros, axis=1, block_size=block_size)
    return g.cast(plus(g, g.matmul(a, transposed(g, weights), DType.FLOAT32), bias), a.dtype)


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    g: Builder,
    table: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index that is out of range gives zeros."""
    axis, along = normal_axis(gather_axis, table.rank), normal_axis(quantize_axis, table.rank)
    require_rank(scales, table.rank, "the scales")
    if table.dtype is DType.UINT8:
        table = _unpacked(g, table, bits, table.shape[-1] * (8 // bits))
        middle = g.constant(2 ** (bits - 1), table.dtype)
        zero_points = _unpacked(g, zero_points, bits, scales.shape[-1]) if is_given(zero_points) else middle
    block_size = block_size or g.assume(table.shape[along])
    _require_positive(block_size=block_size)
    scales = g.broadcast(scales, with_item(table.shape, along, dims.ceil_div(table.shape[along], block_size)))
    values = dequantize(g, table, scales, zero_points, axis=along, block_size=block_size)
    indices, size = g.cast(indices, DType.INT64), table.shape[axis]
    inside = (indices >= -size) & (indices < size)
    taken = g.gather(values, axis, g.where(inside, indices, 0))
    return g.where(g.reshape(inside, inside.shape + (1,) * (table.rank - axis - 1)), taken, 0)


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
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    node: NodeInfo,
) -> list[Value | None]:
    require_rank(x, 3)
    projected = integer_matmul_to_float(g, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return attend_projection(
        g, projected, (), num_heads, node, past, mask, None, unidirectional, mask_filter_value, scale
    )


def _requantized(g: Builder, y: Value, scale: Value, zero_point: Value | None, like: Value) -> Value:
    return quantize(g, y, scale, zero_point if is_given(zero_point) else g.constant(0, like.dtype))


@microsoft("QLinearAdd", "QLinearMul")
def quantized_arithmetic(
    g: Builder,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    node: NodeInfo,
) -> Value:
    function = "add" if node.operator == "QLinearAdd" else "mul"
    y = g.apply(function, dequantize(g, a, a_scale, a_zero), dequantize(g, b, b_scale, b_zero))
    return _requantized(g, y, y_scale, y_zero, a)


@microsoft("QLinearWhere")
def quantized_where(g: Builder, condition: Value, *operands: Value) -> Value:
    if len(operands) != 8:
        raise ModelError(f"expected 9 inputs, not {len(operands) + 1}")
    y = g.where(condition, dequantize(g, *operands[:3]), dequantize(g, *operands[3:6]))
    return quantize(g, y, *operands[6:])


@microsoft("QLinearConcat")
def quantized_concat(g: Builder, y_scale: Value, y_zero: Value, *operands: Value, axis: int) -> Value:
    if not operands or len(operands) % 3:
        raise ModelError("each part must be a tensor, its scale and its zero point")
    parts = [dequantize(g, *operands[first : first + 3]) for first in range(0, len(operands), 3)]
    return quantize(g, g.concat(parts, axis), y_scale, y_zero)


@microsoft("QLinearSigmoid", "QLinearLeakyRelu")
def quantized_activation(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    alpha: float = 0.01,
    node: NodeInfo,
) -> Value:
    y = dequantize(g, x, x_scale, x_zero)
    y = g.apply("sigmoid", y) if node.operator == "QLinearSigmoid" else g.where(y < 0, y * alpha, y)
    return _requantized(g, y, y_scale, y_zero, x)


@microsoft("QLinearSoftmax")
def quantized_softmax(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    y, axis = dequantize(g, x, x_scale, x_zero), normal_axis(axis, x.rank)
    if opset < 13:  # it was over all the axes from `axis` on
        y = g.reshape(y, (*x.shape[:axis], dims.product(x.shape[axis:])))
    return quantize(g, g.reshape(g.emit(Softmax(axis), y), x.shape), y_scale, y_zero)


@microsoft("QLinearReduceMean")
def quantized_mean(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Value:
    axes = normal_axes(axes or range(x.rank), x.rank)
    y = g.mean(dequantize(g, x, x_scale, x_zero), axes)
    return _requantized(g, y if keepdims else g.squeeze(y, axes), y_scale, y_zero, x)


@microsoft("QLinearGlobalAveragePool")
def quantized_global_pool(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y_scale: Value,
    y_zero: Value,
    *,
    channels_last: Flag = 0,
) -> Value:
    channels = -1 if channels_last else 1
    y = global_average_pool(g, g.move_axis(dequantize(g, x, x_scale, x_zero), channels, 1))
    return quantize(g, g.move_axis(y, 1, channels), y_scale, y_zero)


@microsoft("QLinearAveragePool")
@takes_geometry
def quantized_average_pool(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: Flag = 0,
    geometry: Geometry,
) -> Value:
    channels = -1 if channels_last else 1
    y = g.move_axis(dequantize(g, x, x_scale, x_zero), channels, 1)
    y = average_pool(g, y, ceil_mode=ceil_mode, count_include_pad=count_include_pad, geometry=geometry)
    return _requantized(g, g.move_axis(y, 1, channels), y_scale, y_zero, x)
