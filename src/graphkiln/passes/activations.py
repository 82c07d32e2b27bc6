"""Recovers GELU and softmax from their pieces."""

from __future__ import annotations

import math

from graphkiln.ir import Node, Value
from graphkiln.ops import Builder, Reduce, Softmax
from graphkiln.passes.engine import rewrite
from graphkiln.passes.matching import function_of, operands_of
from graphkiln.passes.polynomials import equals, ingredients, monomial

_SLOPE = math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _SLOPE

# curve: (function, a, b, c, d), where function(x) = (a + b * curve(c * x + d * x**3)) * x
_GELU_FORMS: dict[str | None, tuple[str, float, float, float, float]] = {
    "erf": ("gelu", 0.5, 0.5, math.sqrt(0.5), 0),
    "tanh": ("gelu_tanh", 0.5, 0.5, _SLOPE, _CUBIC),
    "sigmoid": ("gelu_tanh", 0, 1, 2 * _SLOPE, 2 * _CUBIC),
}


@rewrite("add", "mul", "div")
def recover_gelu(g: Builder, node: Node) -> Value | None:
    for curve in ingredients(node.output):
        if function_of(curve) not in _GELU_FORMS:
            continue
        function, a, b, c, d = _GELU_FORMS[function_of(curve)]
        (argument,) = curve.producer.inputs
        for x in (value for value in ingredients(argument) if value.type == node.output.type):
            inside = {term: k for term, k in [(monomial(x), c), (monomial(x, x, x), d)] if k}
            outside = {term: k for term, k in [(monomial(x), a), (monomial(x, curve), b)] if k}
            if equals(argument, inside) and equals(node.output, outside):
                return g.apply(function, x)
    return None


def _before_shift(shifted: Value, axis: int) -> Value | None:
    """`x`, where `shifted` is `x` less its maximum along the axis."""
    match operands_of(shifted, "sub"):
        case x, peak if peak.producer.op == Reduce("max", (axis,)) and peak.producer.inputs[0] is x:
            return x
    return None


@rewrite("mul", "div")
def recover_softmax(g: Builder, node: Node) -> Value | None:
    """Without the shift by the maximum, the pieces overflow where softmax does not, and so they stay."""
    for total in ingredients(node.output):
        op = total.producer.op
        if not isinstance(op, Reduce) or op.combine != "add" or len(op.axes) > 1:
            continue
        (powers,) = total.producer.inputs
        x = _before_shift(powers.producer.inputs[0], op.axes[0]) if function_of(powers) == "exp" else None
        if x and equals(node.output, {monomial(powers, over=total): 1}):
            return g.emit(Softmax(op.axes[0]), x)
    return None


@rewrite(Softmax)
def drop_softmax_shift(g: Builder, node: Node) -> Value | None:
    x = _before_shift(node.inputs[0], node.op.axis)
    return x and g.emit(node.op, x)


RULES = (recover_gelu, recover_softmax, drop_softmax_shift)
