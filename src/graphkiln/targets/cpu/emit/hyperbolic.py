"""Vectorised hyperbolic functions and their inverses. Each works in float64, and rounds once at the end."""

from __future__ import annotations

import math

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.polynomials import series
from graphkiln.targets.cpu.emit.transcendental import exp, log1p
from graphkiln.targets.cpu.emit.values import Val

_WIDE = DType.FLOAT64
_HUGE = 2.0**60  # adding 1 to this changes nothing, and its square is still finite


def sinh(x: Val) -> Val:
    size = abs(x).to(_WIDE)
    half, square = exp(size, doublings=-1), size * size
    near = (size * square).fma(series(square, lambda n: 1 / math.factorial(2 * n + 3), 1, x.dtype), size)
    return (size < 1).select(near, half - 0.25 / half).to(x.dtype).intrinsic("copysign", x)


def cosh(x: Val) -> Val:
    half = exp(abs(x).to(_WIDE), doublings=-1)
    return (half + 0.25 / half).to(x.dtype)


def _log_of_sum(size: Val, excess: Val) -> Val:
    """`log(1 + size + excess)`, where `excess` tends to `size`, but may have overflowed on the way."""
    is_huge = size > _HUGE
    result = log1p(is_huge.select(size, size + excess))
    return is_huge.select(result + math.log(2), result)


def asinh(x: Val) -> Val:
    size = abs(x).to(_WIDE)
    excess = size * size / (1 + size.fma(size, 1).intrinsic("sqrt"))
    return _log_of_sum(size, excess).to(x.dtype).intrinsic("copysign", x)


def acosh(x: Val) -> Val:
    size = x.to(_WIDE) - 1
    result = _log_of_sum(size, size.fma(size, size * 2).intrinsic("sqrt"))
    return (x < 1).select(math.nan, result.to(x.dtype))


def atanh(x: Val) -> Val:
    size = abs(x).to(_WIDE)
    return (log1p(size * 2 / (1 - size)) * 0.5).to(x.dtype).intrinsic("copysign", x)
