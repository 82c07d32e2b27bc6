"""The QLinear operators, which take bytes and give bytes."""

from __future__ import annotations

from collections.abc import Sequence

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.operators.integer_products import quantized_conv
from graphkiln.frontends.onnx.operators.microsoft import Flag, microsoft
from graphkiln.frontends.onnx.operators.pooling import average_pool, global_average_pool
from graphkiln.frontends.onnx.operators.quantisation import dequantize, quantize
from graphkiln.frontends.onnx.operators.softmax import merged_from
from graphkiln.frontends.onnx.registry import NodeInfo
from graphkiln.ir import Value
from graphkiln.ops import Builder, Softmax
from graphkiln.ops.lowerings.operands import is_given
from graphkiln.ops.shape_rules import normal_axes, normal_axis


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
    if opset < 13:
        y = merged_from(g, y, axis)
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


@microsoft("QLinearConv")
@takes_geometry
def quantized_conv_in_either_layout(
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
    channels_last: Flag = 0,
    group: int = 1,
    geometry: Geometry,
) -> Value:
    """The weights keep the standard layout."""
    channels = -1 if channels_last else 1
    operands = g.move_axis(x, channels, 1), x_scale, x_zero, weights, weights_scale, weights_zero
    y = quantized_conv(g, *operands, y_scale, y_zero, bias, group=group, geometry=geometry)
    return g.move_axis(y, 1, channels)
