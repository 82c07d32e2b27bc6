"""Vectorised `x ** y`, as `exp(y * log(x))`. The exponential magnifies errors, so both need spare digits."""

from __future__ import annotations

import math

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.exact import exact_product, exact_sum
from graphkiln.targets.cpu.emit.polynomials import polynomial
from graphkiln.targets.cpu.emit.transcendental import LN2_PARTS, exp, exp_of_sum, log, split_exponent
from graphkiln.targets.cpu.emit.values import Val

_TWO_THIRDS = (2 / 3, 3.700743415417188e-17)
_HUGE_EXPONENT = 2.0**70  # takes every base but 1 out of range, and keeps products finite


def power(x: Val, y: Val) -> Val:
    x, y = x.f.unified(x, y)
    if x.dtype is DType.FLOAT32:
        magnitude = exp(log(abs(x).to(DType.FLOAT64)) * y.to(DType.FLOAT64)).to(x.dtype)
    else:
        magnitude = _wide_power(abs(x), y.at_least(-_HUGE_EXPONENT).at_most(_HUGE_EXPONENT))
    is_whole = y.intrinsic("floor").eq(y)
    is_odd = is_whole & (y * 0.5).intrinsic("floor").ne(y * 0.5)
    result = is_odd.select(magnitude.intrinsic("copysign", x), magnitude)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return (y.eq(0) | x.eq(1) | (x.eq(-1) & abs(y).eq(math.inf))).select(1, result)


def _wide_power(x: Val, y: Val) -> Val:
    high, low = _log_in_two_parts(x)
    product, rest = exact_product(high, y)
    special = x.eq(0).select(-math.inf, x) * y
    return exp_of_sum(((x > 0) & (x < math.inf)).select(product, special), low.fma(y, rest))


def _log_in_two_parts(x: Val) -> tuple[Val, Val]:
    """To 64 bits: `n * log(2) + 2 * s + 2/3 * s ** 3 + ...`, where `s = m / (m + 2)`."""
    n, m = split_exponent(x)
    divisor, divisor_rest = exact_sum(m, 2)
    inverse = 1 / divisor
    s = m * inverse
    back, back_rest = exact_product(s, divisor)
    s_rest = (m - back - back_rest - s * divisor_rest) * inverse
    square, square_rest = exact_product(s, s)
    cube, cube_rest = exact_product(square, s)
    term, term_rest = exact_product(cube, _TWO_THIRDS[0])
    term_rest += square_rest.fma(s, cube_rest) * _TWO_THIRDS[0] + cube * _TWO_THIRDS[1]
    tail = cube * square * polynomial(square, [2 / (2 * k + 5) for k in range(11)])
    total, first_rest = exact_sum(n * LN2_PARTS[0], s * 2)
    total, second_rest = exact_sum(total, term)
    moved = s_rest * 2 * square.fma(square + 1, 1)  # what the rest of `s` adds to the whole series
    return exact_sum(total, n.fma(LN2_PARTS[1], first_rest + second_rest + term_rest + moved) + tail)
