"""Vectorised exponentials, logarithms and their kin, to within a few units in the last place.

The float32 polynomials are minimax fits over the reduced ranges. float64 uses plain series.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.values import Val

LOG2_E = math.log2(math.e)
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4  # the first times an exponent is exact


class _Precision(NamedTuple):
    integer: DType
    mantissa_bits: int
    bias: int
    expm1_tail: Sequence[float]  # (expm1(r) - r) / r², for |r| <= ln(2) / 2
    log_terms: int


_PRECISIONS = {
    DType.FLOAT32: _Precision(
        DType.INT32, 23, 127, (0.499999934, 0.166665201, 0.0416683943, 0.00836878062, 0.00138144648), 4
    ),
    DType.FLOAT64: _Precision(DType.INT64, 52, 1023, [1 / math.factorial(n) for n in range(2, 14)], 10),
}
_EXP2 = (1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151287, 0.00132647239)  # for |r| <= 1/2
# log2 of the normal distribution's tail beyond t; it keeps falling up to _TAIL_END.
_TAIL = (-1, -1.15112186, -0.459041422, -0.0530279001, 0.00782373971, -0.000689442488, 2.38769857e-05)
_TAIL_END = 14.0
_ERF_NEAR_ZERO = (1.12837917, -0.376126199, 0.11283393, -0.0268354346, 0.0051159817, -0.000676109569)


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Lowest power first."""
    result = x.f.number(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def library_call(name: str, *operands: Val) -> Val:
    """A double-precision function of the C library, lane by lane."""
    f = operands[0].f
    wide = [operand.to(DType.FLOAT64) for operand in f.unified(*operands)]
    if wide[0].lanes == 1:
        return f.call(name, *wide, returns=DType.FLOAT64).to(operands[0].dtype)
    result = f.variable(wide[0])
    for lane in f.range(wide[0].lanes):
        element = f.call(name, *(operand.lane(lane) for operand in wide), returns=DType.FLOAT64)
        result.value = result.value.with_lane(lane, element)
    return result.value.to(operands[0].dtype)


def _nearest_power(x: Val, factor: float) -> tuple[Val, Val]:
    """`n = round(x * factor)` and `2 ** n`, which is 0 and infinity at the ends of the exponents."""
    precision = _PRECISIONS[x.dtype]
    rounder = 1.5 * 2**precision.mantissa_bits + precision.bias
    shifted = x + rounder if factor == 1 else x.fma(factor, rounder)
    return shifted - rounder, (shifted.bits_as(precision.integer) << precision.mantissa_bits).bits_as(x.dtype)


def _expm1_parts(x: Val) -> tuple[Val, Val, Val]:
    """`n`, `2 ** n` and `e`, where `exp(x) = 2 ** n * (1 + e)`."""
    n, power = _nearest_power(x, LOG2_E)
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return n, power, (r * r).fma(polynomial(r, _PRECISIONS[x.dtype].expm1_tail), r)


def exp(x: Val) -> Val:
    precision = _PRECISIONS[x.dtype]
    reach = (precision.bias + precision.mantissa_bits + 2) / LOG2_E
    n, _, excess = _expm1_parts(x.at_least(-reach).at_most(reach))
    half, first = _nearest_power(n, 0.5)  # two factors reach the subnormals, and the very largest results
    return excess.fma(first, first) * _nearest_power(n - half, 1)[1]


def exp2_of_negative(x: Val) -> Val:
    """For `x <= 0`, where results below the normal range may be 0."""
    if x.dtype is not DType.FLOAT32:
        return exp(x * math.log(2))
    x = x.at_least(-127)
    n, power = _nearest_power(x, 1)
    return polynomial(x - n, _EXP2) * power


def exp_of_negative(x: Val) -> Val:
    return exp2_of_negative(x * LOG2_E) if x.dtype is DType.FLOAT32 else exp(x)


def expm1(x: Val) -> Val:
    return (x > 40).select(exp(x), _bounded_expm1(x.at_least(-40)))


def _bounded_expm1(x: Val) -> Val:
    _, power, excess = _expm1_parts(x.at_most(40))
    return excess.fma(power, power - 1)


def tanh(x: Val) -> Val:
    grown = _bounded_expm1(abs(x) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def sigmoid(x: Val) -> Val:
    reach = _PRECISIONS[x.dtype].bias / LOG2_E
    x = x.at_least(-reach - 0.5).at_most(reach)
    if x.dtype is not DType.FLOAT32:
        _, power, excess = _expm1_parts(-x)
        return 1 / (excess + 1).fma(power, 1)
    n, power = _nearest_power(x, -LOG2_E)
    return 1 / polynomial(x.fma(-LOG2_E, -n), _EXP2).fma(power, 1)


def _normal_tail(x: Val) -> Val:
    return exp2_of_negative(polynomial(abs(x).at_most(_TAIL_END), _TAIL))


def erf(x: Val) -> Val:
    if x.dtype is not DType.FLOAT32:
        return library_call("erf", x)
    far = _normal_tail(x * math.sqrt(2)).fma(-2, 1).intrinsic("copysign", x)
    return (abs(x) < 0.75).select(x * polynomial(x * x, _ERF_NEAR_ZERO), far)


def gelu(x: Val) -> Val:
    if x.dtype is not DType.FLOAT32:
        return x * 0.5 * library_call("erfc", x * -math.sqrt(0.5))
    tail = _normal_tail(x)
    return x * (x < 0).select(tail, 1 - tail)


def gelu_tanh(x: Val) -> Val:
    scale = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (x * x).fma(0.044715 * scale, scale))


def log(x: Val) -> Val:
    integer, mantissa_bits, bias, _, terms = _PRECISIONS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = is_subnormal.select(x * 2.0**mantissa_bits, x).bits_as(integer)
    exponent = (bits - x.f.number(math.sqrt(0.5), x.dtype).bits_as(integer)) >> mantissa_bits
    m = (bits - (exponent << mantissa_bits)).bits_as(x.dtype) - 1
    n = is_subnormal.select(exponent - mantissa_bits, exponent).to(DType.INT32).to(x.dtype)
    s = m / (m + 2)  # log(1 + m) = 2 atanh(s), and 2s = m - m s
    series = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(terms)])
    result = n.fma(_LN2_HIGH, s.fma(series - m, n * _LN2_LOW) + m)
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Val) -> Val:
    rounded = x + 1
    corrected = log(rounded) * (x / (rounded - 1))
    return (rounded.eq(1) | x.eq(math.inf)).select(x, corrected)


def power(x: Val, y: Val) -> Val:
    if x.dtype is not DType.FLOAT32:
        return library_call("pow", x, y)
    x, y = x.f.unified(x, y)
    magnitude = exp(log(abs(x).to(DType.FLOAT64)) * y.to(DType.FLOAT64)).to(x.dtype)
    is_whole = y.intrinsic("floor").eq(y)
    is_odd = is_whole & (y * 0.5).intrinsic("floor").ne(y * 0.5)
    result = is_odd.select(magnitude.intrinsic("copysign", x), magnitude)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return (y.eq(0) | x.eq(1) | (x.eq(-1) & abs(y).eq(math.inf))).select(1, result)


def sine(x: Val, quarter_turns: int = 0) -> Val:
    """`sin(x + quarter_turns * pi / 2)`. Large arguments go to the C library, which reduces them exactly."""
    name = "cos" if quarter_turns else "sin"
    if x.dtype is not DType.FLOAT32:
        return library_call(name, x)
    wide, rounder = x.to(DType.FLOAT64), 1.5 * 2**52
    shifted = wide.fma(1 / math.pi, quarter_turns / 2) + rounder
    turns = shifted - rounder - quarter_turns / 2
    r = turns.fma(-1.2246467991473532e-16, turns.fma(-math.pi, wide))
    value = r * polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    flipped = value.bits_as(DType.INT64) ^ (shifted.bits_as(DType.INT64) << 63)
    result = x.f.variable(flipped.bits_as(DType.FLOAT64).to(x.dtype))
    with x.f.if_((abs(x) > 1e6).any(), rare=True):
        result.value = (abs(x) > 1e6).select(library_call(name, x), result.value)
    return result.value
