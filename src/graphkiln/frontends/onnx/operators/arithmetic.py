"""Elementwise arithmetic, logic and comparisons."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Literal

import numpy as np

from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import scalar
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import along_channels, as_float, is_given
from graphkiln.ops.shape_rules import common_dtype, normal_axis

_SAME_NAME = (
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp", "Expm1", "Floor",
    "IsNaN", "Log1p", "Neg", "Not", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh",
)  # fmt: skip
_UNARY = {operator: operator.lower() for operator in _SAME_NAME} | {"BitwiseNot": "not"}
_BINARY = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div",
    "And": "and", "Or": "or", "Xor": "xor", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor",
    "Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "lt", "GreaterOrEqual": "le",
}  # fmt: skip
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def _at_axis(g: Builder, b: Value, a: Value, axis: int | None) -> Value:
    """Before opset 7, `axis` said where in `a` the axes of `b` begin."""
    return b if axis is None else along_channels(g, b, a.rank, normal_axis(axis, a.rank))


@importer(*_UNARY)
def unary(g: Builder, x: Value, *, node: NodeInfo) -> Value:
    return g.apply(_UNARY[node.operator], x)


@importer(*_BINARY)
def binary(
    g: Builder, a: Value, b: Value, *, node: NodeInfo, broadcast: int = 0, axis: int | None = None
) -> Value:
    b = _at_axis(g, b, a, axis if broadcast else None)
    if node.operator.startswith("Greater"):
        a, b = b, a
    return g.apply(_BINARY[node.operator], a, b)


@importer("Pow")
def power(g: Builder, x: Value, exponent: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    exponent = _at_axis(g, exponent, x, axis if broadcast else None)
    is_alike = exponent.dtype is x.dtype or (x.dtype.is_integer and exponent.dtype.is_integer)
    base = x if is_alike else as_float(g, x)
    return g.cast(g.apply("pow", base, g.cast(exponent, base.dtype)), x.dtype)


@importer("Mod")
def modulo(g: Builder, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return g.apply("fmod" if fmod else "mod", a, b)


@importer("BitShift")
def bit_shift(g: Builder, x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return g.apply("shl" if direction == "LEFT" else "shr", x, count)


@importer("Reciprocal")
def reciprocal(g: Builder, x: Value) -> Value:
    return 1 / x


@importer("Erf")
def error_function(g: Builder, x: Value) -> Value:
    return g.cast(g.apply("erf", x if x.dtype.is_float else as_float(g, x)), x.dtype)


@importer("IsInf")
def is_infinite(g: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = g.widen(x)
    if detect_negative and detect_positive:
        return g.apply("eq", g.apply("abs", x), math.inf)
    if detect_negative or detect_positive:
        return g.apply("eq", x, math.inf if detect_positive else -math.inf)
    return g.full(x.shape, False, DType.BOOL)


@importer("Max", "Min")
def extreme(g: Builder, first: Value, *rest: Value, node: NodeInfo) -> Value:
    return reduce(partial(g.apply, node.operator.lower()), rest, first)


@importer("Sum", "Mean")
def total(g: Builder, first: Value, *rest: Value, node: NodeInfo) -> Value:
    dtype = common_dtype(first.tensor, *(term.tensor for term in rest))
    result = sum(map(g.widen, rest), g.widen(first))
    return g.cast(result / (1 + len(rest)) if node.operator == "Mean" else result, dtype)


@importer("Clip")
def clip_to_attributes(
    g: Builder, x: Value, *, min: float = -_LARGEST_FLOAT32, max: float = _LARGEST_FLOAT32
) -> Value:
    return g.clip(x, min, max)


@importer("Clip", since=11)
def clip(g: Builder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    for function, bound in ("max", low), ("min", high):
        if is_given(bound):
            x = g.apply(function, x, scalar(g, bound))
    return x
