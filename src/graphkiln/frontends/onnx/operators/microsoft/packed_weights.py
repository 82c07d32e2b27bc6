"""Weights of 2, 4 or 8 bits, packed into bytes, with a scale for each block."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.frontends.onnx.operators.microsoft.layers import plus
from graphkiln.frontends.onnx.operators.quantisation import dequantize
from graphkiln.ir import DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.codes import unpacked
from graphkiln.ops.lowerings.operands import is_given, require_positive, require_rank, transposed
from graphkiln.ops.quantisation import Dequantize
from graphkiln.ops.shape_rules import normal_axis, with_item

_OPERAND_BITS = {2: 16, 3: 16, 4: 8}  # by accuracy level; the others ask for float32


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
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    require_positive(K=K, N=N, block_size=block_size)
    if b.tensor.size == 0:
        return g.cast(plus(g, g.full((*a.shape[:-1], N), 0, a.dtype), bias), a.dtype)
    blocks = -(-K // block_size)
    codes = unpacked(g, g.reshape(b, (N, blocks * block_size * bits // 8)), bits, K)
    scales = g.reshape(scales, (N, blocks))
    if not is_given(zero_points):
        zeros = g.constant(2 ** (bits - 1), codes.dtype)
    elif zero_points.dtype.is_float:
        zeros = g.reshape(zero_points, (N, blocks))
    else:
        zeros = unpacked(g, g.reshape(zero_points, (N, -(-blocks * bits // 8))), bits, blocks)
    if is_given(groups):
        owners, block_size = g.with_shape(groups, [K], "the length of g_idx and K"), 1
        scales, zeros = (g.gather(x, 1, owners) if x.rank else x for x in (scales, zeros))
    weights = dequantize(g, codes, g.widen(scales), zeros, axis=1, block_size=block_size)
    if accuracy_level in _OPERAND_BITS and isinstance(op := weights.producer.op, Dequantize):
        weights = g.emit(replace(op, operand_bits=_OPERAND_BITS[accuracy_level]), *weights.producer.inputs)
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
        table = unpacked(g, table, bits, table.shape[-1] * (8 // bits))
        middle = g.constant(2 ** (bits - 1), table.dtype)
        zero_points = unpacked(g, zero_points, bits, scales.shape[-1]) if is_given(zero_points) else middle
    block_size = block_size or g.assume(table.shape[along])
    require_positive(block_size=block_size)
    scales = g.broadcast(scales, with_item(table.shape, along, dims.ceil_div(table.shape[along], block_size)))
    values = dequantize(g, table, scales, zero_points, axis=along, block_size=block_size)
    indices, size = g.cast(indices, DType.INT64), table.shape[axis]
    inside = (indices >= -size) & (indices < size)
    taken = g.gather(values, axis, g.where(inside, indices, 0))
    return g.where(g.reshape(inside, inside.shape + (1,) * (table.rank - axis - 1)), taken, 0)
