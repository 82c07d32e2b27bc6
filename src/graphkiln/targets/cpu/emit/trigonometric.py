"""Vectorised circular functions and their inverses, to within two units in the last place.

Each works in float64. For a float32 result it takes fewer terms, and rounds once at the end.
"""

from __future__ import annotations

import math

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.exact import exact_product, exact_sum
from graphkiln.targets.cpu.emit.library import or_library
from graphkiln.targets.cpu.emit.polynomials import series
from graphkiln.targets.cpu.emit.values import Val

_WIDE = DType.FLOAT64
_HALF_PI = (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33)  # their sum holds 160 bits
_LARGEST_ANGLE = 2.0**44  # up to here, the count of quarter turns is out by at most 1/256
_REDUCED_SQUARE = 0.63  # a little over (pi / 4) ** 2, to allow for that
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_TAN_EIGHTH_TURN = math.sqrt(2) - 1  # tan(pi / 8)


def _within_quarter_turn(x: Val) -> tuple[Val, Val, Val]:
    """`n`, `sin(r)` and `cos(r)`, where `x = n * pi / 2 + r`. Only the low bits of `n` have meaning."""
    wide = x.to(_WIDE)
    shifted = wide.fma(2 / math.pi, _ROUNDER)
    turns = shifted - _ROUNDER
    high, low = exact_product(turns, _HALF_PI[0])
    r, rest = wide - high - low, None
    if x.dtype is _WIDE:
        high, low = exact_product(turns, -_HALF_PI[1])
        r, rest = exact_sum(r, high)
        rest = turns.fma(-_HALF_PI[2], rest + low)
    else:
        r = turns.fma(-_HALF_PI[1], r)
    square = r * r
    odd = square * series(
        square, lambda n: -((-1) ** n) / math.factorial(2 * n + 3), _REDUCED_SQUARE, x.dtype
    )
    even = series(square, lambda n: (-1) ** n / math.factorial(2 * n + 4), _REDUCED_SQUARE, x.dtype)
    even = even.fma(square, -0.5)
    if rest is None:
        return shifted.bits_as(DType.INT64), r.fma(odd, r), square.fma(even, 1)
    return shifted.bits_as(DType.INT64), r + r.fma(odd, rest), 1 + square.fma(even, -r * rest)


def _finished(name: str, x: Val, result: Val) -> Val:
    result = result.to(x.dtype)
    if name != "cos":
        result = x.eq(0).select(x, result)  # keeps the sign of a zero
    return or_library(result, abs(x) > _LARGEST_ANGLE, name, x)


def _sine_after(turns: Val, sine: Val, cosine: Val) -> Val:
    chosen = (turns & 1).eq(0).select(sine, cosine)
    return (chosen.bits_as(DType.INT64) ^ ((turns & 2) << 62)).bits_as(_WIDE)


def sin(x: Val) -> Val:
    return _finished("sin", x, _sine_after(*_within_quarter_turn(x)))


def cos(x: Val) -> Val:
    turns, sine, cosine = _within_quarter_turn(x)
    return _finished("cos", x, _sine_after(turns + 1, sine, cosine))


def tan(x: Val) -> Val:
    turns, sine, cosine = _within_quarter_turn(x)
    is_even = (turns & 1).eq(0)
    return _finished("tan", x, is_even.select(sine, -cosine) / is_even.select(cosine, sine))


def _plus_quarter_turns(turns: Val, angle: Val) -> Val:
    return turns.fma(_HALF_PI[0], turns.fma(_HALF_PI[1], angle))


def _slope_angle(rise: Val, run: Val, precision: DType) -> tuple[Val, Val]:
    """For sides that are not negative: 0, 1/2 or 1 quarter turns, and the small angle that is left."""
    is_flat, is_steep = rise <= run * _TAN_EIGHTH_TURN, rise * _TAN_EIGHTH_TURN > run
    above = is_flat.select(rise, is_steep.select(-run, rise - run))
    z = above / is_flat.select(run, is_steep.select(rise, rise + run))
    square = z * z
    tail = series(square, lambda n: -((-1) ** n) / (2 * n + 3), _TAN_EIGHTH_TURN**2, precision)
    return is_flat.select(0, is_steep.select(1, z.f.number(0.5, _WIDE))), (z * square).fma(tail, z)


def atan(x: Val) -> Val:
    angle = _plus_quarter_turns(*_slope_angle(abs(x).to(_WIDE), x.f.number(1, _WIDE), x.dtype))
    return angle.to(x.dtype).intrinsic("copysign", x)


def atan2(y: Val, x: Val) -> Val:
    y, x = y.f.unified(y, x)
    rise, run = abs(y).to(_WIDE), abs(x).to(_WIDE)
    # Their sum must not overflow, nor their multiples underflow.
    scale = (rise + run > 2.0**1000).select(0.25, (rise + run < 1).select(2.0**60, x.f.number(1, _WIDE)))
    is_diagonal = rise.eq(run)  # two zeros and two infinities have no quotient
    rise = is_diagonal.select((rise > 0).to(_WIDE), rise * scale)
    turns, angle = _slope_angle(rise, is_diagonal.select(1, run * scale), x.dtype)
    is_left = x.to(_WIDE).bits_as(DType.INT64) < 0
    angle = _plus_quarter_turns(is_left.select(2 - turns, turns), is_left.select(-angle, angle))
    return angle.to(x.dtype).intrinsic("copysign", y)


def _small_arcsine(x: Val) -> tuple[Val, Val]:
    """Whether `|x| <= 1/2`. If so `asin(x)`, and otherwise `acos(|x|) / 2` with the sign of `x`."""
    wide = x.to(_WIDE)
    is_small = abs(wide) <= 0.5
    square = is_small.select(wide * wide, abs(wide).fma(-0.5, 0.5))
    z = is_small.select(wide, square.intrinsic("sqrt").intrinsic("copysign", wide))
    tail = series(square, lambda n: math.comb(2 * n + 2, n + 1) / 4 ** (n + 1) / (2 * n + 3), 0.25, x.dtype)
    return is_small, (z * square).fma(tail, z)


def asin(x: Val) -> Val:
    is_small, angle = _small_arcsine(x)
    far = abs(angle).fma(-2, _HALF_PI[1]) + _HALF_PI[0]
    return is_small.select(angle, far).to(x.dtype).intrinsic("copysign", x)


def acos(x: Val) -> Val:
    is_small, angle = _small_arcsine(x)
    turns = is_small.select(1, (x < 0).select(2, x.f.number(0, _WIDE)))
    return _plus_quarter_turns(turns, is_small.select(-angle, angle * 2)).to(x.dtype)
