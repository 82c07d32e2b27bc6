"""The code for each of the IR's elementwise functions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit import exact, hyperbolic, powers, transcendental, trigonometric
from graphkiln.targets.cpu.emit.conversions import nearest_int32, saturated
from graphkiln.targets.cpu.emit.values import Val


def _extreme(bounded: Callable[[Val, Val], Val], a: Val, b: Val) -> Val:
    """A NaN in either operand wins. Against a constant, LLVM folds the second test away."""
    if not a.text.startswith("%"):
        a, b = b, a
    return b.is_nan().select(b, bounded(a, b)) if a.dtype.is_float else bounded(a, b)


def _add(a: Val, b: Val) -> Val:
    return a | b if a.dtype is DType.BOOL else a + b


def _quotient(a: Val, divisor: Val, is_constant: bool) -> Val:
    """No CPU divides vectors of integers, but floats that hold them exactly give the same quotients."""
    if is_constant or a.dtype.bits > 32:  # LLVM multiplies by a constant's inverse
        return a / divisor
    real, whole = (DType.FLOAT32, DType.INT32) if a.dtype.bits < 32 else (DType.FLOAT64, a.dtype)
    return (a.to(real) / divisor.to(real)).to(whole).to(a.dtype)


def _divide(a: Val, b: Val) -> Val:
    """Steps around the two integer divisions that trap: by 0, and of the lowest value by -1."""
    if a.dtype.is_float:
        return a / b
    is_constant = not b.text.startswith("%")
    if a.dtype.kind == "unsigned":
        return b.eq(0).select(0, _quotient(a, b.at_least(1), is_constant))
    traps = b.eq(0) | b.eq(-1)
    return traps.select(a * b, _quotient(a, traps.select(1, b), is_constant))


def _remainder(a: Val, b: Val) -> Val:
    return exact.remainder(a, b) if a.dtype.is_float else b.eq(0).select(0, a - _divide(a, b) * b)


def _modulo(a: Val, b: Val) -> Val:
    rest = _remainder(a, b)
    result = (rest.ne(0) & ((rest < 0) ^ (b < 0))).select(rest + b, rest)
    return result.intrinsic("copysign", b) if a.dtype.is_float else result


def _power(a: Val, b: Val) -> Val:
    if a.dtype.is_float:
        return powers.power(a, b)
    f = a.f
    a, b = f.unified(a, b)
    result, square = f.variable(1, a.dtype, a.lanes), f.variable(a)
    left = f.variable((b < 0).select(b & 1, b))
    with f.while_(lambda: left.value.ne(0).any()):
        result.value = (left.value & 1).ne(0).select(result.value * square.value, result.value)
        square.value *= square.value
        left.value >>= 1
    return ((b < 0) & abs(a).ne(1)).select(0, result.value)


def _shift_left(a: Val, count: Val) -> Val:
    return count.is_index_below(a.dtype.bits).select(a << count, 0)


def _shift_right(a: Val, count: Val) -> Val:
    return count.is_index_below(a.dtype.bits).select(a >> count, a >> (a.dtype.bits - 1) >> 1)


def _sign(a: Val) -> Val:
    return (a > 0).select(1, (a < 0).select(-1, a))


def _intrinsic(name: str) -> Callable[[Val], Val]:
    return lambda x: x.intrinsic(name)


_FUNCTIONS_IN = {
    transcendental: ("exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "gelu", "gelu_tanh"),
    trigonometric: ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    hyperbolic: ("sinh", "cosh", "asinh", "acosh", "atanh"),
}

ELEMENTWISE: dict[str, Callable[..., Val]] = {
    **{name: getattr(module, name) for module, names in _FUNCTIONS_IN.items() for name in names},
    **{name: _intrinsic(name) for name in ("floor", "ceil", "trunc", "sqrt")},
    **{name: getattr(operator, name) for name in ("neg", "abs", "sub", "mul", "xor", "lt", "le")},
    "round": _intrinsic("rint"),
    "isnan": Val.is_nan,
    "sign": _sign,
    "add": _add,
    "div": _divide,
    "mod": _modulo,
    "fmod": _remainder,
    "pow": _power,
    "max": partial(_extreme, Val.at_least),
    "min": partial(_extreme, Val.at_most),
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "shl": _shift_left,
    "shr": _shift_right,
    "eq": Val.eq,
    "select": Val.select,
}

# What lowerings may use besides. The IR has no such functions.
INSTRUCTIONS: dict[str, Callable[..., Val]] = {
    "fma": Val.fma,
    "at_least": Val.at_least,
    "at_most": Val.at_most,
    "nearest": nearest_int32,
    "saturate_int8": partial(saturated, dtype=DType.INT8),
    "saturate_uint8": partial(saturated, dtype=DType.UINT8),
}
