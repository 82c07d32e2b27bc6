"""Conversions to and from quantised tensors."""

from __future__ import annotations

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.casts import convert
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import scalar
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import DType, Value, dims
from graphkiln.ir.float_formats import FLOAT8S
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import along_channels, broadcast_into
from graphkiln.ops.quantisation import Dequantize, repeat_blocks, shifts
from graphkiln.ops.shape_rules import normal_axis, with_item


def _with_rank_of(g: Builder, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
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


def per_element(g: Builder, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, in a form that broadcasts to `x`."""
    parameter = _with_rank_of(g, parameter, x, axis, block_size)
    if block_size <= 0 or parameter.tensor.size == 1:
        return parameter
    return repeat_blocks(g, parameter, x, _axis_of(x, axis), block_size)


def from_steps(g: Builder, steps: Value, zero_point: Value | None, dtype: DType, saturate: int = 1) -> Value:
    """A number of steps from the zero point, as a `dtype`."""
    steps = g.apply("round", g.widen(steps)) if dtype.is_integer else g.widen(steps)
    if shifts(zero_point):
        steps = steps + g.cast(zero_point, steps.dtype)
    if dtype.bits > 16:  # float32 cannot hold its extremes, so it would wrap where it should saturate
        raise ModelError(f"cannot quantise to {dtype}")
    if dtype.is_integer:
        return g.cast(g.clip(steps, *dtype.extremes), dtype)
    return convert(g, steps, dtype, saturate)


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
    zero_point = per_element(g, zero_point, x, axis, block_size) if shifts(zero_point) else None
    division = element_type(precision) if precision else _computable(scale.dtype)
    steps = g.cast(x, division) / g.cast(per_element(g, scale, x, axis, block_size), division)
    return from_steps(g, steps, zero_point, dtype, saturate)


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
    parameters = [_with_rank_of(g, parameter, x, axis, block_size) for parameter in (scale, zero_point)]
    has_blocks = block_size > 0 and any(parameter.tensor.size != 1 for parameter in parameters)
    op = Dequantize(dtype, _axis_of(x, axis), block_size) if has_blocks else Dequantize(dtype)
    may_be_multiplied = x.rank > 1 and (x.dtype in FLOAT8S or (x.dtype.is_integer and x.dtype.bits <= 8))
    return g.emit(op, x, *parameters) if may_be_multiplied else op.decompose(g, x, *parameters)


@importer("DynamicQuantizeLinear")
def quantize_dynamically(g: Builder, x: Value) -> tuple[Value, Value, Value]:
    low, high = (g.apply(end, scalar(g, g.reduce(end, x, range(x.rank))), 0) for end in ("min", "max"))
    scale = g.where(g.apply("eq", low, high), 1, (high - low) / 255)
    zero_point = from_steps(g, -low / scale, None, DType.UINT8)
    return from_steps(g, x / scale, zero_point, DType.UINT8), scale, zero_point
