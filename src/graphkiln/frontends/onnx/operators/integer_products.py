"""Matrix products and convolutions of quantised tensors. Their sums are exact."""

from __future__ import annotations

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.convolution import add_bias, fit_weights, with_channels
from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.operators.quantisation import from_steps, per_element
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import scalar
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.open_kernels import convolved
from graphkiln.ops.lowerings.operands import broadcast_into
from graphkiln.ops.quantisation import BYTES, IntegerConv, centred, centred_weights, integer_product, shifts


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
    return g.squeeze(from_steps(g, steps, _per_row(y_zero), y_zero.dtype), added)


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
    weights, geometry = fit_weights(g, x, weights, group, geometry, may_be_open=True)
    x = with_channels(g, x, weights.shape[1] * group)
    x_zero = g.cast(scalar(g, x_zero), x.dtype) if shifts(x_zero) else g.constant(0, x.dtype)
    weights_zero = per_element(g, weights_zero, weights, 0) if shifts(weights_zero) else None
    steps = centred_weights(g, weights, weights_zero)
    window, x = geometry.sliding(g, x.shape[2:]).cropped(g, x)
    return convolved(g, IntegerConv(window, group), x, steps, x_zero)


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
    sums = integer_conv(g, x, weights, x_zero, weights_zero, group=group, geometry=geometry)
    sums = add_bias(g, sums, bias)
    factor = scalar(g, x_scale) * per_element(g, weights_scale, sums, 1) / scalar(g, y_scale)
    return from_steps(g, g.cast(sums, factor.dtype) * factor, scalar(g, y_zero), y_zero.dtype)
