"""Vespa's operators and scalar functions, which work cell by cell."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.language.types import joined
from graphkiln.frontends.vespa.mapped.joins import aligned
from graphkiln.frontends.vespa.mapped.rows import rows_of
from graphkiln.frontends.vespa.mapped.subsets import either
from graphkiln.frontends.vespa.named import Named, arranged, common_sizes, stored
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder

_MAX_FACTORS = 6


def _primitive(name: str) -> Callable[..., Value]:
    return lambda g, *operands: g.apply(name, *operands)


def truth(g: Builder, x: Value) -> Value:
    return x if x.dtype is DType.BOOL else ~g.apply("eq", g.widen(x), 0)


def _extreme(name: str) -> Callable[..., Value]:
    def compute(g: Builder, a: Value, b: Value) -> Value:
        """As in C++, the first operand wins unless a comparison favours the second."""
        if b.data is not None and not np.isnan(b.data).any():
            return g.apply(name, a, b)
        return g.where(a < b if name == "max" else b < a, b, a)

    return compute


def _log10(g: Builder, x: Value) -> Value:
    """Exact at the powers of ten, where people take its floor."""
    estimate = g.apply("log", x) / math.log(10)
    whole = g.apply("round", estimate)
    return g.where(g.apply("abs", estimate - whole) < g.apply("abs", whole) * 2.0**-51, whole, estimate)


def _ldexp(g: Builder, x: Value, exponent: Value) -> Value:
    """In two steps, since the power alone may overflow where the result does not."""
    whole = g.clip(g.apply("trunc", exponent), -2046, 2046)
    half = g.apply("trunc", whole / 2)
    return x * g.apply("pow", 2, half) * g.apply("pow", 2, whole - half)


def _nearly_equal(g: Builder, a: Value, b: Value) -> Value:
    """At most one float apart: by their ratio beyond 1, and else if no float lies between them."""

    def rounded(x: Value) -> Value:
        return g.cast(g.cast(x, DType.FLOAT32), DType.FLOAT64)

    ratio, x, y = rounded(b / a), rounded(a), rounded(b)
    middle = rounded((x + y) / 2)
    adjacent = (g.apply("eq", middle, x) | g.apply("eq", middle, y)) & (g.apply("abs", y) < 2)
    close_ratio = (ratio >= 1 - 2.0**-24) & (ratio <= 1 + 2.0**-23)
    return g.apply("eq", a, b) | g.where(g.apply("abs", a) > 1, close_ratio, adjacent)


def _bit(g: Builder, x: Value, position: Value) -> Value:
    position = g.cast(position, DType.INT64)
    shifted = g.apply("shr", g.cast(x, DType.UINT8), g.cast(position, DType.UINT8))
    return truth(g, shifted & 1) & (position >= 0) & (position < 8)


def _hamming(g: Builder, a: Value, b: Value) -> Value:
    count = g.cast(a, DType.UINT8) ^ g.cast(b, DType.UINT8)
    for width, mask in (1, 0x55), (2, 0x33), (4, 0x0F):
        count = (count & mask) + (g.apply("shr", count, width) & mask)
    return count


_SAME_NAME = "abs acos asin atan ceil cos cosh erf exp floor log sigmoid sin sinh sqrt tan tanh"

UNARY: dict[str, Callable[..., Value]] = {
    **{name: _primitive(name) for name in _SAME_NAME.split()},
    "-": _primitive("neg"),
    "!": lambda g, x: ~truth(g, x),
    "elu": lambda g, x: g.where(x < 0, g.apply("expm1", x), x),
    "fabs": _primitive("abs"),
    "isNan": _primitive("isnan"),
    "log10": _log10,
    "relu": lambda g, x: g.apply("max", x, 0),
    "round": lambda g, x: g.apply("floor", x) + g.cast(x - g.apply("floor", x) >= 0.5, x.dtype),
    "sign": lambda g, x: g.where(x >= 0, g.constant(1, x.dtype), -1),
    "square": lambda g, x: x * x,
}

BINARY: dict[str, Callable[..., Value]] = {
    "+": _primitive("add"),
    "-": _primitive("sub"),
    "*": _primitive("mul"),
    "/": _primitive("div"),
    "%": _primitive("fmod"),
    "^": _primitive("pow"),
    "==": _primitive("eq"),
    "!=": lambda g, a, b: ~g.apply("eq", a, b),
    "~=": _nearly_equal,
    "<": lambda g, a, b: a < b,
    "<=": lambda g, a, b: a <= b,
    ">": lambda g, a, b: a > b,
    ">=": lambda g, a, b: a >= b,
    "&&": lambda g, a, b: truth(g, a) & truth(g, b),
    "||": lambda g, a, b: truth(g, a) | truth(g, b),
    **{name: _primitive(name) for name in ("atan2", "fmod", "pow")},
    "bit": _bit,
    "hamming": _hamming,
    "ldexp": _ldexp,
    "max": _extreme("max"),
    "min": _extreme("min"),
}

_CONVERT_THEMSELVES = {"!", "&&", "||", "bit", "hamming"}
_NEED_DOUBLES = {"~=", "ldexp", "log10"}
_BEAR_ROUNDING = {"+", "-", "*", "/", "max", "min"}  # a float in place of a double moves them by one step


def apply(g: Builder, name: str, *given: Named) -> Named:
    """A map or a join by one of `UNARY` or `BINARY`."""
    type, operands = joined(*(operand.type for operand in given)), aligned(g, given)
    if name == "*" and (kept := [operand for operand in operands if not _is_one(operand)]) != operands:
        first = (kept or operands)[0]  # multiplying by ones is how Vespa adds a dimension of size 1
        return Named(stored(g, first.value, type.cell), first.axes, type, first.factors)
    axes = tuple(common_sizes(operands))
    values = [arranged(g, operand, axes) for operand in operands]
    if name not in _CONVERT_THEMSELVES:
        in_floats = type.cell == "float" and name not in _NEED_DOUBLES
        in_floats &= all(_suits_float(value, name in _BEAR_ROUNDING) for value in values)
        values = [g.cast(value, DType.FLOAT32 if in_floats else DType.FLOAT64) for value in values]
    result = (UNARY if len(operands) == 1 else BINARY)[name](g, *values)
    factors = _factors(operands) if name == "*" and type.dimensions else ()
    return Named(stored(g, result, type.cell), axes, type, factors)


def is_in(g: Builder, x: Named, items: Sequence[float]) -> Named:
    wide = g.cast(x.value, DType.FLOAT64)
    return Named(reduce(operator.or_, (g.apply("eq", wide, item) for item in items)), x.axes, joined(x.type))


def choose(g: Builder, condition: Named, a: Named, b: Named) -> Named:
    """Both branches are computed, as none can fail and documents may differ in which they take."""
    if a.type != b.type:
        raise ModelError(f"the branches have different types: {a.type} and {b.type}")
    if set(rows_of(a)) != set(rows_of(b)):
        return either(g, Named(truth(g, condition.value), condition.axes), a, b)
    a, b, condition = aligned(g, [a, b, condition])
    axes = tuple(common_sizes([a, b, condition]))
    dtype = a.value.dtype if a.value.dtype is b.value.dtype else a.type.dtype
    branches = (g.cast(arranged(g, branch, axes), dtype) for branch in (a, b))
    return Named(g.where(truth(g, arranged(g, condition, axes)), *branches), axes, a.type)


def _is_one(x: Named) -> bool:
    return not x.axes and x.value.data is not None and bool(x.value.data == 1)


def _suits_float(x: Value, may_round: bool) -> bool:
    if x.dtype.bits < 64:
        return True
    if x.data is None:
        return may_round
    with np.errstate(all="ignore"):
        return np.allclose(x.data.astype(np.float32), x.data, 1e-7 if may_round else 0, 0)


def _factors(operands: Sequence[Named]) -> tuple[Named, ...]:
    factors = tuple(factor for operand in operands for factor in operand.factors or [operand])
    if len(factors) <= _MAX_FACTORS:
        return factors
    return tuple(Named(operand.value, operand.axes, operand.type) for operand in operands)
