"""Weights of 2, 4 or 8 bits, packed into bytes, with a scale for each block."""

from __future__ import annotations

from typing import Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.frontends.onnx.operators.microsoft.layers import plus
from graphkiln.frontends.onnx.operators.quantisation import dequantize
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import is_given, require_positive, require_rank, transposed
from graphkiln.ops.shape_rules import normal_axis, with_item

_UNPACKED = {2: DType.UINT2, 4: DType.UINT4}


def _unpacked(g: Builder, x: Value, bits: int, length: Dim) -> Value:
    """The first `length` integers that the bytes of the last axis hold, low bits first."""
    if x.dtype is not DType.UINT8:
        raise ModelError(f"packed integers must be uint8, not {x.dtype}")
    places, mask = np.arange(0, 8, bits, dtype=np.uint8), 2**bits - 1
    shape, dtype = (*x.shape[:-1], x.shape[-1] * len(places)), _UNPACKED.get(bits, DType.UINT8)
    g.require(length, "<=", shape[-1], "expected {} packed integers, but there are {}", length, shape[-1])
    if x.data is None:
        codes = g.cast(g.apply("shr", x[..., None], g.constant(places)) & mask, dtype)
    else:  # folding would refuse to grow a weight
        codes = g.constant(np.stack([x.data >> place & mask for place in places], -1).view(dtype.numpy))
    return g.narrow(g.reshape(codes, shape), -1, 0, length)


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
    require_positive(K=K, N=N, block_size=block_size)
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
    require_positive(block_size=block_size)
    scales = g.broadcast(scales, with_item(table.shape, along, dims.ceil_div(table.shape[along], block_size)))
    values = dequantize(g, table, scales, zero_points, axis=along, block_size=block_size)
    indices, size = g.cast(indices, DType.INT64), table.shape[axis]
    inside = (indices >= -size) & (indices < size)
    taken = g.gather(values, axis, g.where(inside, indices, 0))
    return g.where(g.reshape(inside, inside.shape + (1,) * (table.rank - axis - 1)), taken, 0)
