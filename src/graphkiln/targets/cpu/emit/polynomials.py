"""Polynomials that stand in for a function over a short range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.values import Val

_SERIES_TERMS = 30  # enough for float64 where each term is a quarter of the last, as in asin's series
# What may be cut from a series: a small part of the last place of a result of this type.
_NEGLIGIBLE = {DType.FLOAT32: 2.0**-29, DType.FLOAT64: 2.0**-55}


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Lowest power first."""
    result = x.f.number(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def series(x: Val, term: Callable[[int], float], highest: float, precision: DType) -> Val:
    """The sum of `term(n) * x ** n` over all `n`, for `x` from 0 to `highest`."""
    return polynomial(x, _economised(tuple(map(term, range(_SERIES_TERMS))), highest, precision))


@cache
def _economised(terms: tuple[float, ...], highest: float, precision: DType) -> list[float]:
    """Cutting a series in Chebyshev's basis spreads the error evenly, and so needs half the terms."""
    spread = np.polynomial.Polynomial(terms).convert((0, highest), np.polynomial.Chebyshev)
    return [*map(float, spread.trim(_NEGLIGIBLE[precision]).convert(kind=np.polynomial.Polynomial).coef)]
