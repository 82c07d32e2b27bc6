"""Conversions between element types."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import numpy as np

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.onnx.float_sizes import truncated_sizes
from graphkiln.frontends.onnx.messages import TensorProto
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import Array, DType, TensorType, Value
from graphkiln.ops import Bitcast, Builder
from graphkiln.ops.opaque import interpret

Rounding: TypeAlias = Literal["up", "down", "nearest"]

_MANTISSA_BITS = 52  # of a float64
_E8M0_BIAS_GAP = 1023 - 127
_E8M0_NAN = 255


@importer("Cast")
def cast_1(g: Builder, x: Value, *, to: str | int) -> Value:
    return convert(g, x, element_type(TensorProto.DataType.Value(to) if isinstance(to, str) else to))


@importer("Cast", since=6)
def cast(g: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: Rounding = "up") -> Value:
    return convert(g, x, element_type(to), saturate, round_mode)


@importer("CastLike")
def cast_like(g: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: Rounding = "up") -> Value:
    return convert(g, x, like.dtype, saturate, round_mode)


@importer("BitCast")
def bit_cast(g: Builder, x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    if dtype is DType.BOOL and x.dtype.bits == 8:  # a bool that is neither 0 nor 1 would upset later kernels
        return g.cast(g.emit(Bitcast(DType.UINT8), x), dtype)
    return g.emit(Bitcast(dtype), x)


def convert(g: Builder, x: Value, dtype: DType, saturate: int = 1, rounding: Rounding = "up") -> Value:
    if x.dtype is dtype:
        return x
    if "complex" in (x.dtype.kind, dtype.kind):
        raise ModelError(f"cannot convert {x.dtype} to {dtype}")
    if dtype is DType.STRING:
        number = g.cast(x, DType.UINT8) if x.dtype is DType.BOOL else g.widen(x)
        return interpret(g, _format, [number], TensorType(dtype, x.shape))[0]
    if x.dtype is DType.STRING:
        x = _parse(g, x, dtype)
    if dtype is DType.FLOAT8_E8M0:
        return _to_power_of_two(g, x, saturate, rounding)
    if dtype.is_float and dtype.bits == 8 and saturate:
        import ml_dtypes  # slow to import

        largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
        x = g.clip(g.widen(x) if x.dtype.is_float else g.cast(x, DType.FLOAT32), -largest, largest)
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 8:
        low, high = dtype.extremes  # ONNX leaves the result open outside these, and `ml_dtypes` gives 0
        x = g.where((g.widen(x) > low - 1) & (g.widen(x) < high + 1), g.widen(x), 0)
    may_be_sizes = x.dtype.is_float and dtype in (DType.INT64, DType.INT32)
    if may_be_sizes and (sizes := truncated_sizes(g, x)) is not None:
        return g.constant(sizes, dtype)
    return g.cast(x, dtype)


def _to_power_of_two(g: Builder, x: Value, saturate: int, rounding: Rounding) -> Value:
    """A float8e8m0 is a bare exponent. Adding to a float's mantissa carries into its exponent."""
    x = g.apply("abs", g.cast(x, DType.FLOAT64))
    carry = {"up": 2**_MANTISSA_BITS - 1, "nearest": 2 ** (_MANTISSA_BITS - 1), "down": 0}[rounding]
    exponent = g.apply("shr", g.emit(Bitcast(DType.INT64), x) + carry, _MANTISSA_BITS) - _E8M0_BIAS_GAP
    code = g.clip(exponent, 0, _E8M0_NAN - 1)
    is_nan = g.apply("isnan", x) if saturate else g.apply("isnan", x) | ~g.apply("eq", code, exponent)
    return g.emit(Bitcast(DType.FLOAT8_E8M0), g.cast(g.where(is_nan, _E8M0_NAN, code), DType.UINT8))


def _format(numbers: Array) -> Array:
    def spell(number: float) -> str:
        if isinstance(number, int):
            return str(number)
        if math.isfinite(number):
            return f"{number:.8g}"
        return "NaN" if math.isnan(number) else str(number).upper()

    return np.asarray(np.frompyfunc(spell, 1, 1)(numbers), object)


def _parse(g: Builder, x: Value, dtype: DType) -> Value:
    """The numbers that strings spell, in the widest type of `dtype`'s kind."""
    wide = DType.INT64 if dtype.is_integer else DType.FLOAT64

    def read(text: str) -> float:
        try:
            if not dtype.is_integer:
                return float(text)
            whole = int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))
            return (whole + 2**63) % 2**64 - 2**63
        except (ValueError, OverflowError):
            raise InputError(f"cannot read {text!r} as {dtype}") from None

    return interpret(g, np.frompyfunc(read, 1, 1), [x], TensorType(wide, x.shape))[0]
