"""Recovers layer, instance and RMS normalisation from their pieces."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Dim, Node, Sizes, Value, dims
from graphkiln.ops import Builder, Cast, Normalize, Reduce, Reshape
from graphkiln.passes.engine import rewrite
from graphkiln.passes.matching import either_order, function_of, input_of, operands_of, scaling, uniform
from graphkiln.passes.polynomials import ARITHMETIC, Monomial, Polynomial, expand, ingredients, monomial


class _Mean(NamedTuple):
    of: Value
    axes: tuple[int, ...]


class _Spread(NamedTuple):
    """The mean square of `x`, about `centre` or about 0."""

    x: Value
    axes: tuple[int, ...]
    centre: Value | None


class _Affine(NamedTuple):
    """`normalised * scale * gain + shift`. The scale and the shift each have at most one tensor."""

    scale: Monomial
    gain: float
    shift: Polynomial


@rewrite(*ARITHMETIC)
def recover_normalisation(g: Builder, node: Node) -> Value | None:
    """`(x - mean) / deviation`, even where a scale or a bias is woven into it."""
    for deviation in ingredients(node.output):
        if function_of(deviation) != "sqrt":
            continue
        variance, epsilon = _without_epsilon(deviation.producer.inputs[0])
        if (spread := _as_spread(variance)) is None:
            continue
        if (affine := _as_affine(node.output, spread, deviation)) is None:
            continue
        result = g.emit(Normalize(spread.axes, epsilon, centred=spread.centre is not None), spread.x)
        for factor, _ in affine.scale:
            result *= factor
        result *= affine.gain
        for term, coefficient in affine.shift.items():
            result += next((bias * coefficient for bias, _ in term), coefficient)
        return result
    return None


def _as_affine(value: Value, spread: _Spread, deviation: Value) -> _Affine | None:
    x, _, centre = spread
    variables = {x, deviation, centre or x}
    terms = expand(value, variables)
    core = monomial(x, over=deviation)
    if (main := next((term for term in terms if core <= term), None)) is None:
        return None
    gain, scale = terms.pop(main), main - core
    if centre and terms.pop(scale | monomial(centre, over=deviation), None) != -gain:
        return None
    if centre and not all(_is_finite_constant(factor) for factor, _ in scale):
        return None  # `x * scale - mean * scale` is NaN for an infinite scale
    if len(terms) > 1 or any(len(term) > 1 or _mentions(term, variables) for term in (scale, *terms)):
        return None
    return _Affine(scale, gain, terms)


def _is_finite_constant(value: Value) -> bool:
    return value.data is not None and bool(np.isfinite(value.data).all())


def _mentions(term: Monomial, variables: set[Value]) -> bool:
    return any(factor in variables or power != 1 for factor, power in term)


def _without_epsilon(value: Value) -> tuple[Value, float]:
    for variance, constant in either_order(operands_of(value, "add")):
        if (epsilon := uniform(constant)) is not None and 0 <= epsilon < math.inf:
            return variance, epsilon
    return value, 0.0


def _as_spread(variance: Value) -> _Spread | None:
    if (mean := _as_mean(variance)) and (x := _root_of(mean.of)):
        match operands_of(x, "sub"):
            case uncentred, centre if _as_mean(centre) == (uncentred, mean.axes):
                return _Spread(uncentred, mean.axes, centre)
        return _Spread(x, mean.axes, None)
    clamped = (value for value, floor in either_order(operands_of(variance, "max")) if uniform(floor) == 0)
    match operands_of(next(clamped, variance), "sub"):  # the mean square, less the square of the mean
        case first, second if (mean := _as_mean(first)) and (x := _root_of(mean.of)):
            if (middle := _root_of(second)) and _as_mean(middle) == (x, mean.axes):
                return _Spread(x, mean.axes, middle)
    return None


def _root_of(square: Value) -> Value | None:
    factors = operands_of(square, "mul")
    return factors[0] if len(set(factors)) == 1 else None


def _as_mean(value: Value) -> _Mean | None:
    """Narrow floats are summed in float32, between two casts."""
    wide = input_of(value, Cast) or value
    total, factor = scaling(wide) or (next(iter(operands_of(wide, "div")), wide), None)
    op = total.producer.op
    if total is wide or not (isinstance(op, Reduce) and op.combine == "add" and wide.dtype.is_float):
        return None
    (x,) = total.producer.inputs
    count = dims.product(x.shape[axis] for axis in op.axes)
    if factor is None:
        is_mean = _as_size(wide.producer.inputs[1]) == count
    else:
        is_mean = isinstance(count, int) and math.isclose(factor * count, 1, rel_tol=1e-7)
    if wide is not value:
        x = input_of(x, Cast) or x
    return _Mean(x, op.axes) if is_mean and x.dtype is value.dtype and wide.dtype is x.dtype.wide else None


def _as_size(value: Value) -> Dim | None:
    for kind in Reshape, Cast, Reshape:
        value = input_of(value, kind) or value
    op = value.producer.op
    return op.values[0] if isinstance(op, Sizes) and len(op.values) == 1 else None


RULES = (recover_normalisation,)
