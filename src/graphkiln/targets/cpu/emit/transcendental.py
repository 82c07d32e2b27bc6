"""Vectorised exponentials, logarithms and their kin, to within a few units in the last place.

The float32 polynomials are minimax fits over the reduced ranges. float64 uses plain series.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.exact import exact_product, exact_sum
from graphkiln.targets.cpu.emit.polynomials import polynomial
from graphkiln.targets.cpu.emit.values import Val

LOG2_E = math.log2(math.e)
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4  # the first times an exponent is exact
LN2_PARTS = (math.floor(math.log(2) * 2**32) / 2**32, 1.9082149292705877e-10)  # the same, to 85 bits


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
_WIDE_ERF_NEAR_ZERO = [
    2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(15)
]
# (1 + 2 x) exp(x²) erfc(x), as a polynomial in (x - 4) / (x + 4): a Chebyshev fit for x from 0.45 to 29.
_SCALED_ERFC = (
    1.2329951186255526, -0.13962111684056255, 0.015379652102618777, 0.06809705425469767,
    -0.1010390660362383, 0.09373283499818905, -0.06633036581397628, 0.037167515539714355,
    -0.01619773403380318, 0.00503196996281551, -0.0007577734795646601, -0.00019925665014089585,
    0.0001506226249164781, -2.4399175070253008e-05, -1.1225068998628388e-05, 5.7089944714048155e-06,
    3.000847947399063e-07, -8.229342631323104e-07, 6.656895690237857e-08, 1.0588287063449777e-07,
    -1.2056910206403893e-08, -1.051462539841937e-08,
)  # fmt: skip
_ERFC_END = 28.0  # erfc is 0 from here on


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


def _within_reach(x: Val) -> Val:
    """Beyond these bounds, an exponential is 0 or infinite."""
    precision = _PRECISIONS[x.dtype]
    reach = (precision.bias + precision.mantissa_bits + 2) / LOG2_E
    return x.at_least(-reach).at_most(reach)


def _two_factors(n: Val) -> tuple[Val, Val]:
    """Of `2 ** n`. They reach the subnormals, and the very largest results."""
    half, first = _nearest_power(n, 0.5)
    return first, _nearest_power(n - half, 1)[1]


def exp(x: Val, doublings: int = 0) -> Val:
    """`exp(x) * 2 ** doublings`."""
    n, _, excess = _expm1_parts(_within_reach(x))
    first, second = _two_factors(n + doublings if doublings else n)
    return excess.fma(first, first) * second


def exp_of_sum(high: Val, low: Val) -> Val:
    """In float64, and so nearly exact before its last rounding that `3 ** 2` comes to 9."""
    bounded = _within_reach(high)
    n, _ = _nearest_power(bounded, LOG2_E)
    r, rest = exact_sum(n.fma(-LN2_PARTS[0], bounded), n.fma(-LN2_PARTS[1], bounded.eq(high).select(low, 0)))
    total, lost = exact_sum(r, 1)
    small = (r * r).fma(polynomial(r, _PRECISIONS[high.dtype].expm1_tail), rest.fma(total, lost))
    first, second = _two_factors(n)
    return (total + small) * first * second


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


def _wide_erf(x: Val) -> tuple[Val, Val, Val]:
    """Whether `x` is near 0; `erf(x)`, right if it is; and `erfc(|x|)`, right if it is not."""
    size = abs(x).at_most(_ERFC_END)
    scaled = polynomial((size - 4) / (size + 4), _SCALED_ERFC) / size.fma(2, 1)
    far = scaled * exp_of_sum(*exact_product(size, -size))
    return size < 0.75, x * polynomial(x * x, _WIDE_ERF_NEAR_ZERO), far


def erf(x: Val) -> Val:
    if x.dtype is not DType.FLOAT32:
        is_near, near, tail = _wide_erf(x)
        return is_near.select(near, (1 - tail).intrinsic("copysign", x))
    far = _normal_tail(x * math.sqrt(2)).fma(-2, 1).intrinsic("copysign", x)
    return (abs(x) < 0.75).select(x * polynomial(x * x, _ERF_NEAR_ZERO), far)


def gelu(x: Val) -> Val:
    if x.dtype is not DType.FLOAT32:
        is_near, near, tail = _wide_erf(x * math.sqrt(0.5))
        return x * 0.5 * is_near.select(1 + near, (x < 0).select(tail, 2 - tail))
    tail = _normal_tail(x)
    return x * (x < 0).select(tail, 1 - tail)


def gelu_tanh(x: Val) -> Val:
    scale = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (x * x).fma(0.044715 * scale, scale))


def split_exponent(x: Val) -> tuple[Val, Val]:
    """`n` and `m`, where `x = 2 ** n * (1 + m)`, and `1 + m` is within a factor of sqrt(2) of 1."""
    integer, mantissa_bits, bias, _, _ = _PRECISIONS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = is_subnormal.select(x * 2.0**mantissa_bits, x).bits_as(integer)
    exponent = (bits - x.f.number(math.sqrt(0.5), x.dtype).bits_as(integer)) >> mantissa_bits
    m = (bits - (exponent << mantissa_bits)).bits_as(x.dtype) - 1
    return is_subnormal.select(exponent - mantissa_bits, exponent).to(DType.INT32).to(x.dtype), m


def log(x: Val) -> Val:
    (n, m), terms = split_exponent(x), _PRECISIONS[x.dtype].log_terms
    s = m / (m + 2)  # log(1 + m) = 2 atanh(s), and 2s = m - m s
    series = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(terms)])
    result = n.fma(_LN2_HIGH, s.fma(series - m, n * _LN2_LOW) + m)
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Val) -> Val:
    rounded = x + 1
    corrected = log(rounded) + (x - (rounded - 1)) / rounded.at_least(2.0**-60)  # not 0 / 0 at -1
    return (rounded.eq(1) | x.eq(math.inf)).select(x, corrected)
