"""Quantised tensors and their products. A zero point that is None stands for 0."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from graphkiln.ir import DType, TensorType, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.shape_rules import common_shape
from graphkiln.ops.windows import Conv, Window

BYTES = (DType.INT8, DType.UINT8)


def shifts(zero_point: Value | None) -> TypeGuard[Value]:
    if zero_point is None or zero_point.tensor.size == 0:
        return False
    return zero_point.data is None or bool(zero_point.data.any())


def centred(g: Builder, x: Value, zero_point: Value | None, dtype: DType) -> Value:
    """`x` less its zero point, as a `dtype`, or `x` itself if there is nothing to subtract."""
    return g.cast(x, dtype) - g.cast(zero_point, dtype) if shifts(zero_point) else x


def centred_weights(g: Builder, weights: Value, zero_point: Value | None) -> Value:
    """Integers of at most a byte less their zero point: as int8 if constants show that they fit."""
    if weights.data is None or (zero_point is not None and zero_point.data is None):
        return centred(g, weights, zero_point, DType.INT16)
    steps = weights.data
    if zero_point is not None and zero_point.data is not None and shifts(zero_point):
        steps = steps.astype(np.int16) - zero_point.data.astype(np.int16)
    fits = steps.dtype.kind not in "iu" or (steps.min(initial=0) >= -128 and steps.max(initial=0) <= 127)
    return g.constant(steps, DType.INT8 if fits else DType.INT16)


def repeat_blocks(g: Builder, parameter: Value, x: Value, axis: int, block: int) -> Value:
    """A scale or a zero point with an element for each block, in a form that broadcasts to `x`."""
    if block == 1 or parameter.shape[axis] == 1:
        return parameter
    return g.gather(parameter, axis, g.iota(x.shape[axis]) / block)


@dataclass(frozen=True)
class Dequantize(Composite):
    """`(x - zero_point) * scale`. All have one rank; along `axis`, `block` elements share each parameter."""

    dtype: DType
    axis: int = 0
    block: int = 1
    operand_bits: int = 32  # how few the model lets a product with these round its other operand to

    folds = False  # even small weights must stay narrow, for their layer to be recognised

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def decompose(self, g: Builder, x: Value, scale: Value, zero_point: Value) -> Value:
        wide = self.dtype.wide
        zero = repeat_blocks(g, zero_point, x, self.axis, self.block) if shifts(zero_point) else None
        steps = g.cast(centred(g, x, zero, wide), wide)
        return g.cast(steps * g.cast(repeat_blocks(g, scale, x, self.axis, self.block), wide), self.dtype)


@dataclass(frozen=True)
class DequantizingMatMul(Composite):
    """Floats times a matrix of integers, with a scale and a zero point for each `block` of a column."""

    block: int
    operand_bits: int = 32  # as for `Dequantize`

    def infer(self, a: TensorType, b: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        return TensorType(DType.FLOAT32, (*a.shape[:-1], b.shape[-1]))

    def decompose(self, g: Builder, a: Value, b: Value, scale: Value, zero_point: Value) -> Value:
        weights = g.emit(Dequantize(DType.FLOAT32, 0, self.block), b, scale, zero_point)
        return g.matmul(a, weights, DType.FLOAT32)


@dataclass(frozen=True)
class IntegerConv(Composite):
    """The exact convolution of bytes less one zero point, so that padding stands for a real 0."""

    window: Window
    groups: int

    def infer(self, x: TensorType, weights: TensorType, zero_point: TensorType) -> TensorType:
        return Conv(self.window, self.groups, DType.INT32).infer(x, weights)

    def decompose(self, g: Builder, x: Value, weights: Value, zero_point: Value) -> Value:
        steps = centred(g, x, zero_point, DType.INT16)
        return g.emit(Conv(self.window, self.groups, DType.INT32), steps, weights)


@dataclass(frozen=True)
class Rescale(Composite):
    """`shift + x0 * factor0 + x1 * factor1...`, rounded, clipped to `low..high`, and then moved by `zero`.

    Each `x` holds whole numbers. The rest are finite float32, and a target need not round each product.
    """

    dtype: DType
    low: int
    high: int
    zero: int = 0

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, common_shape(*(operand.shape for operand in operands)))

    def decompose(self, g: Builder, total: Value, *terms: Value) -> Value:
        for x, factor in zip(terms[::2], terms[1::2], strict=True):
            total = g.cast(x, DType.FLOAT32) * factor + total
        return g.cast(g.clip(g.apply("round", total), self.low, self.high) + self.zero, self.dtype)


def integer_product(g: Builder, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """Zero points become corrections by row and column sums, so that both operands stay 8 bits wide."""
    if b.data is not None and b.dtype is DType.UINT8:  # dot instructions take signed weights
        b = g.constant((b.data ^ 0x80).view(np.int8))
        b_zero = g.cast(b_zero, DType.INT32) - 128 if shifts(b_zero) else g.constant(-128, DType.INT32)
    y = g.matmul(a, b, DType.INT32)
    if shifts(a_zero):
        y = y - g.cast(a_zero, DType.INT32) * _sums(g, b, -2)
    if shifts(b_zero):
        row_sums = _sums(g, a, -1)
        if shifts(a_zero):
            row_sums = row_sums - g.cast(a_zero, DType.INT32) * a.shape[-1]
        y = y - row_sums * g.cast(b_zero, DType.INT32)
    return y


def _sums(g: Builder, x: Value, axis: int) -> Value:
    if x.data is not None and x.dtype in BYTES:
        return g.constant(x.data.sum(axis, np.int32, keepdims=True))
    return g.reduce("add", g.cast(x, DType.INT32), [axis])
