"""float64 arithmetic with no rounding. A sum or a product is a pair: its rounded value, and the rest."""

from __future__ import annotations

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.library import or_library
from graphkiln.targets.cpu.emit.values import Number, Val

_LARGEST_QUOTIENT = 2.0**52  # whole numbers up to this are exact
_SAFE_MAGNITUDE = 2.0**900  # beyond it and its inverse, the parts of a product may overflow or underflow


def exact_sum(a: Val, b: Number) -> tuple[Val, Val]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def exact_product(a: Val, b: Number) -> tuple[Val, Val]:
    a, b = a.f.unified(a, b)
    product = a * b
    if a.f.machine.features & {"fma", "neon"}:
        return product, a.intrinsic("fma", b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Val) -> tuple[Val, Val]:
    """Two parts of 26 bits, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def remainder(a: Val, b: Val) -> Val:
    """C's `fmod`."""
    a, b = a.f.unified(a, b)
    dividend, divisor = abs(a).to(DType.FLOAT64), abs(b).to(DType.FLOAT64)
    quotient = (dividend / divisor).intrinsic("trunc")
    high, low = exact_product(quotient, divisor)
    rest = dividend - high - low
    rest = (rest < 0).select(rest + divisor, rest)  # the division rounded up to a whole number
    is_usual = (quotient < _LARGEST_QUOTIENT) & (divisor > 1 / _SAFE_MAGNITUDE) & (divisor < _SAFE_MAGNITUDE)
    return or_library(rest.to(a.dtype).intrinsic("copysign", a), ~is_usual, "fmod", a, b)
