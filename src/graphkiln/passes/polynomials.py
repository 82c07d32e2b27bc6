"""Float arithmetic in a normal form, so that a formula matches however it is grouped and ordered."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from typing import TypeAlias

from graphkiln.ir import DType, Value
from graphkiln.passes.matching import function_of, uniform

Monomial: TypeAlias = frozenset[tuple[Value, int]]  # values with their powers
Polynomial: TypeAlias = dict[Monomial, float]

ARITHMETIC = ("add", "sub", "mul", "div", "neg")
_MAX_DEPTH = 6
_MAX_TERMS = 6


def monomial(*factors: Value, over: Value | None = None) -> Monomial:
    powers = {(factor, factors.count(factor)) for factor in factors}
    return frozenset({*powers, (over, -1)} if over else powers)


def ingredients(value: Value) -> Iterator[Value]:
    """The values that a few steps of float arithmetic make `value` from, nearest first."""
    layer, seen = [value] if value.dtype.is_float else [], {value}
    for _ in range(_MAX_DEPTH):
        operands = (
            v for result in layer if function_of(result) in ARITHMETIC for v in result.producer.inputs
        )
        layer = [operand for operand in dict.fromkeys(operands) if operand not in seen]
        if not layer:
            return
        seen.update(layer)
        yield from layer


def expand(value: Value, variables: Collection[Value], depth: int = _MAX_DEPTH) -> Polynomial:
    """`value` as a polynomial in `variables` and in the largest pieces that do not depend on them.

    Terms that cancel stay, with a coefficient of 0, since `x - x` is not 0 for every float.
    """
    if value.data is not None and value.data.size == 1:
        return {monomial(): uniform(value) or 0.0}
    whole, function = {monomial(value): 1.0}, function_of(value)
    if value in variables or function not in ARITHMETIC or not depth:
        return whole
    operands = [expand(operand, variables, depth - 1) for operand in value.producer.inputs]
    if not any(factor in variables for operand in operands for term in operand for factor, _ in term):
        return whole
    terms = _combine(function, *operands)
    return terms if terms and len(terms) <= _MAX_TERMS else whole


def _combine(function: str | None, a: Polynomial, b: Polynomial | None = None) -> Polynomial | None:
    if b is None:
        return {term: -coefficient for term, coefficient in a.items()}
    if function == "div":
        (divisor, coefficient), *others = b.items()
        if others or not coefficient:
            return None
        b = {frozenset((factor, -power) for factor, power in divisor): 1 / coefficient}
    if function in ("add", "sub"):
        terms = [*a.items(), *((term, c if function == "add" else -c) for term, c in b.items())]
    else:
        terms = [(_multiply(s, t), c * d) for (s, c), (t, d) in itertools.product(a.items(), b.items())]
    total: Polynomial = {}
    for term, coefficient in terms:
        total[term] = total.get(term, 0.0) + coefficient
    return total


def _multiply(a: Monomial, b: Monomial) -> Monomial:
    powers = dict(a)
    for factor, power in b:
        powers[factor] = powers.get(factor, 0) + power
    return frozenset(powers.items())


def is_close(a: float, b: float, dtype: DType) -> bool:
    """Whether two constants agree to the digits that people type, or that `dtype` holds."""
    tolerances = {DType.FLOAT64: 1e-12, DType.FLOAT32: 2e-5, DType.FLOAT16: 2e-3, DType.BFLOAT16: 1e-2}
    return math.isclose(a, b, rel_tol=tolerances.get(dtype, 0))


def equals(value: Value, wanted: Polynomial) -> bool:
    found = expand(value, {factor for term in wanted for factor, _ in term})
    return found.keys() == wanted.keys() and all(is_close(found[t], wanted[t], value.dtype) for t in wanted)
