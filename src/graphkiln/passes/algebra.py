"""Identities of arithmetic and logic. Each holds for NaN and infinity, so `x * 0` and `x - x` stay."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphkiln.ir import DType, Node, Value
from graphkiln.ops import Builder, Conv, MatMul
from graphkiln.passes.engine import rewrite
from graphkiln.passes.matching import never_negative, operand_orders, operands_of, uniform

_WHOLE_POWERS: dict[float, Callable[[Value], Value]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}


def _neutral(function: str, dtype: DType) -> Any:
    if function in ("max", "min"):
        lowest, highest = dtype.extremes
        return lowest if function == "max" else highest
    if function == "and":
        return True if dtype is DType.BOOL else -1
    return 1 if function in ("mul", "div", "pow") else 0


@rewrite("add", "sub", "mul", "div", "pow", "max", "min", "and", "or", "xor")
def drop_neutral_operand(g: Builder, node: Node) -> Value | None:
    function = node.op.function
    for x, other in operand_orders(node):
        if (number := uniform(other)) is not None and number == _neutral(function, x.dtype):
            return g.broadcast(x, node.output.shape)
    return None


@rewrite("and", "or")
def decide_logic(g: Builder, node: Node) -> Value | None:
    decisive = node.op.function == "or"
    if any(uniform(operand) is decisive for operand in node.inputs):
        return g.full(node.output.shape, decisive, DType.BOOL)
    return None


@rewrite("not", "neg")
def cancel_negations(g: Builder, node: Node) -> Value | None:
    return next(iter(operands_of(node.inputs[0], node.op.function)), None)


@rewrite("select")
def simplify_select(g: Builder, node: Node) -> Value | None:
    condition, a, b = node.inputs
    if (truth := uniform(condition)) is not None or a is b:
        return g.broadcast(a if truth else b, node.output.shape)
    if opposite := operands_of(condition, "not"):
        return g.where(opposite[0], b, a)
    return None


@rewrite("pow")
def expand_power(g: Builder, node: Node) -> Value | None:
    x, exponent = node.inputs[0], uniform(node.inputs[1])
    if exponent in _WHOLE_POWERS:
        narrow = exponent == 2  # one product rounds once
        power = _WHOLE_POWERS[exponent](x if narrow else g.widen(x))
    elif x.dtype.is_float and exponent in (-1, 0.5, -0.5):
        power = x if exponent == -1 else g.apply("sqrt", x)
        if exponent != -1 and not never_negative(x):  # unlike a root, the power is positive at -0 and -inf
            power = g.where(g.apply("eq", x, -math.inf), math.inf, g.apply("abs", power))
        power = power if exponent > 0 else 1 / power
    else:
        return None
    return g.broadcast(g.cast(power, x.dtype), node.output.shape)


@rewrite("div")
def multiply_by_reciprocal(g: Builder, node: Node) -> Value | None:
    """Only where that is exact, or follows a long sum: one bit can decide a later `floor` or comparison."""
    x, divisor = node.inputs
    if not x.dtype.is_float or divisor.data is None or divisor.data.size > 1 or not uniform(divisor):
        return None
    number = float(divisor.data.item())
    is_exact = abs(math.frexp(number)[0]) == 0.5
    is_rounded = isinstance(x.producer.op, MatMul | Conv) and x.dtype.bits >= 32
    in_range = x.dtype.bits >= 16 and 2**-14 <= abs(number) <= 2**14
    return x * (1 / number) if in_range and (is_exact or is_rounded) else None


RULES = (
    drop_neutral_operand,
    decide_logic,
    cancel_negations,
    simplify_select,
    expand_power,
    multiply_by_reciprocal,
)
