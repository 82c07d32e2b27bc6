"""Quantised tensors, and exact integer products of them."""

from __future__ import annotations

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.casts import convert
from graphkiln.frontends.onnx.operators.convolution import add_bias, fit_weights, with_channels
from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.operators.operands import along_channels, broadcast_into
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import scalar
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.quantisation import (
    BYTES,
    Dequantize,
    IntegerConv,
    centred,
    centred_weights,
    integer_product,
    repeat_blocks,
    shifts,
)
from graphkiln.ops.rules import normal_axis, with_item


def _fitted(g: Builder, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, for a whole tensor, an axis or blocks, with the rank of `x`."""
    if parameter.tensor.size == 1:
        return g.reshape(scalar(g, parameter), (1,) * x.rank)
    axis = _axis_of(x, axis)
    if block_size <= 0:
        if parameter.rank > 1:
            raise ModelError(f"a scale or zero point of {parameter.type} needs a positive block_size")
        return broadcast_into(g, along_channels(g, parameter, x.rank, axis), x.shape)
    blocks = with_item(x.shape, axis, dims.ceil_div(x.shape[axis], block_size))
    return g.with_shape(parameter, blocks, "the sizes of the scale and of the input in blocks")


def _axis_of(x: Value, axis: int) -> int:
    return normal_axis(axis, x.rank) if x.rank > 1 else 0


def _spread(g: Builder, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """As `_fitted`, but in a form that broadcasts to `x`."""
    parameter = _fitted(g, parameter, x, axis, block_size)
    if block_size <= 0 or parameter.tensor.size == 1:
        return parameter
    return repeat_blocks(g, parameter, x, _axis_of(x, axis), block_size)


def _stored(g: Builder, steps: Value, zero_point: Value | None, dtype: DType, saturate: int = 1) -> Value:
    """A number of steps from the zero point, as a `dtype`."""
    steps = g.apply("round", g.widen(steps)) if dtype.is_integer else g.widen(steps)
    if shifts(zero_point):
        steps = steps + g.cast(zero_point, steps.dtype)
    return (
        g.cast(g.clip(steps, *dtype.extremes), dtype)
        if dtype.is_integer
        else convert(g, steps, dtype, saturate)
    )


def _computable(dtype: DType) -> DType:
    return dtype if dtype.is_float and dtype.bits >= 16 else DType.FLOAT32


@importer("QuantizeLinear")
@importer("QuantizeLinear", domain="com.microsoft")
def quantize(
    g: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else DType.UINT8
    if zero_point is not None:
        if output_dtype and zero_point.dtype is not dtype:
            raise ModelError(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
        dtype = zero_point.dtype
    zero_point = _spread(g, zero_point, x, axis, block_size) if shifts(zero_point) else None
    division = element_type(precision) if precision else _computable(scale.dtype)
    steps = g.cast(x, division) / g.cast(_spread(g, scale, x, axis, block_size), division)
    return _stored(g, steps, zero_point, dtype, saturate)


@importer("DequantizeLinear")
@importer("DequantizeLinear", domain="com.microsoft")
def dequantize(
    g: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else _computable(scale.dtype)
    zero_point = zero_point if shifts(zero_point) else g.constant(0, x.dtype)
    parameters = [_fitted(g, parameter, x, axis, block_size) for parameter in (scale, zero_point)]
    has_blocks = block_size > 0 and any(parameter.tensor.size != 1 for parameter in parameters)
    op = Dequantize(dtype, _axis_of(x, axis), block_size) if has_blocks else Dequantize(dtype)
    may_be_multiplied = x.dtype.is_integer and x.dtype.bits <= 8 and x.rank > 1
    return g.emit(op, x, *parameters) if may_be_multiplied else op.decompose(g, x, *parameters)


@importer("DynamicQuantizeLinear")
def quantize_dynamically(g: Builder, x: Value) -> tuple[Value, Value, Value]:
    low, high = (g.apply(end, scalar(g, g.reduce(end, x, range(x.rank))), 0) for end in ("min", "max"))
    scale = g.where(g.apply("eq", low, high), 1, (high - low) / 255)
    zero_point = _stored(g, -low / scale, None, DType.UINT8)
    return _stored(g, x / scale, zero_point, DType.UINT8), scale, zero_point


def _per_row(parameter: Value) -> Value:
    return parameter[:, None] if parameter.rank == 1 else parameter


def _as_matrices(a: Value, b: Value) -> tuple[Value, Value, list[int]]:
    """Vectors as matrices, and the axes that their product must then lose."""
    added = [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    return a[None] if a.rank == 1 else a, b[:, None] if b.rank == 1 else b, added


def _integer_product(g: Builder, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    batch = g.broadcast_shape(a.shape[:-2], b.shape[:-2])
    a_zero = broadcast_into(g, _per_row(a_zero), (*batch, a.shape[-2], 1)) if shifts(a_zero) else None
    b_zero = broadcast_into(g, b_zero, (*batch, 1, b.shape[-1])) if shifts(b_zero) else None
    return integer_product(g, a, b, a_zero, b_zero)


@importer("MatMulInteger")
def integer_matmul(
    g: Builder, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a, b, added = _as_matrices(a, b)
    return g.squeeze(_integer_product(g, a, b, a_zero, b_zero), added)


@importer("QLinearMatMul")
def quantized_matmul(
    g: Builder,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    a, b, added = _as_matrices(a, b)
    if a.dtype.is_integer and b.dtype.is_integer:
        product = g.cast(_integer_product(g, a, b, a_zero, b_zero), DType.FLOAT32)
    else:
        operands = centred(g, a, _per_row(a_zero), DType.FLOAT32), centred(g, b, b_zero, DType.FLOAT32)
        product = g.matmul(*operands, DType.FLOAT32)
    factor = g.widen(_per_row(a_scale)) * g.widen(b_scale) / g.widen(_per_row(y_scale))
    steps = product * broadcast_into(g, factor, product.shape)
    return g.squeeze(_stored(g, steps, _per_row(y_zero), y_zero.dtype), added)


@importer("ConvInteger")
@takes_geometry
def integer_conv(
    g: Builder,
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    *,
    group: int = 1,
    geometry: Geometry,
) -> Value:
    if x.dtype not in BYTES or weights.dtype not in BYTES:
        raise ModelError(f"expected 8-bit integers, not {x.dtype} and {weights.dtype}")
    weights, geometry = fit_weights(g, x, weights, group, geometry)
    x = with_channels(g, x, weights.shape[1] * group)
    x_zero = g.cast(scalar(g, x_zero), x.dtype) if shifts(x_zero) else g.constant(0, x.dtype)
    steps = centred_weights(
        g, weights, _spread(g, weights_zero, weights, 0) if shifts(weights_zero) else None
    )
    return g.emit(IntegerConv(geometry.sliding(g, x.shape[2:]), group), x, steps, x_zero)


@importer("QLinearConv")
@takes_geometry
def quantized_conv(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    geometry: Geometry,
) -> Value:
    sums = add_bias(
        g, integer_conv(g, x, weights, x_zero, weights_zero, group=group, geometry=geometry), bias
    )
    factor = scalar(g, x_scale) * _spread(g, weights_scale, sums, 1) / scalar(g, y_scale)
    return _stored(g, g.cast(sums, factor.dtype) * factor, scalar(g, y_zero), y_zero.dtype)
