"""Questions that rules ask about values."""

from __future__ import annotations

import math
from typing import Any

from graphkiln.ir import Node, Sizes, Value, dims
from graphkiln.ops import Broadcast, Cast, Elementwise, Reduce, View


def function_of(value: Value) -> str | None:
    """The name of the elementwise function that gives a value, if one does."""
    op = value.producer.op
    return op.function if isinstance(op, Elementwise) else None


def operands_of(value: Value, function: str) -> tuple[Value, ...]:
    """The operands of `function`, if that is what gives the value. Otherwise, none."""
    return value.producer.inputs if function_of(value) == function else ()


def either_order(operands: tuple[Value, ...]) -> list[tuple[Value, ...]]:
    return [operands, operands[::-1]] if operands else []


def operand_orders(node: Node) -> list[tuple[Value, ...]]:
    """The operands of an arithmetic or logical function, and swapped too if that gives the same."""
    return [node.inputs] if node.op.function in ("sub", "div", "pow") else either_order(node.inputs)


def input_of(value: Value, kind: type | tuple[type, ...]) -> Value | None:
    """The first input of the value's producer, if that is of this kind."""
    return value.producer.inputs[0] if isinstance(value.producer.op, kind) else None


def uniform(value: Value) -> Any | None:
    """The one number that fills a constant, or a view of one."""
    data = (input_of(value, View) or value).data
    if data is None or not data.size or value.dtype.kind in ("string", "complex"):
        return None
    first = data.flat[0]
    if data.size > 1:
        bits = data.view(f"u{data.itemsize}")  # keeps 0 apart from -0
        if bits.flat[-1] != bits.flat[0] or (bits != bits.flat[0]).any():
            return None
    return first.item()


def unbroadcast(value: Value) -> Value:
    """What a `Broadcast` repeats, unless only a run can tell which of its axes repeat."""
    source = input_of(value, Broadcast)
    if source and all(have in (1, want) for have, want in zip(source.shape, value.shape, strict=True)):
        return source
    return value


def scaling(value: Value) -> tuple[Value, float] | None:
    """`(x, factor)`, for a float `x` that is multiplied or divided by one finite number other than 0."""
    function = function_of(value)
    if function not in ("mul", "div") or not value.dtype.is_float:
        return None
    for x, constant in operand_orders(value.producer):
        if (number := uniform(constant)) and math.isfinite(number) and x.type == value.type:
            return x, number if function == "mul" else 1 / number
    return None


def never_negative(value: Value, depth: int = 8) -> bool:
    """Whether each element of a float tensor is positive, 0 or NaN. False means "not proved"."""
    op, operands, function = value.producer.op, value.producer.inputs, function_of(value)
    if value.data is not None:
        return not (value.data < 0).any()
    if isinstance(op, Sizes):
        return all(dims.known_le(0, size) for size in op.values)
    if function in ("abs", "exp", "sigmoid", "sqrt") or (function == "mul" and operands[0] is operands[1]):
        return value.dtype.is_float
    if depth and function == "max":
        return any(never_negative(operand, depth - 1) for operand in operands[::-1])
    is_sum = isinstance(op, Reduce) and op.combine == "add"
    keeps_sign = is_sum or function in ("add", "mul", "div", "min") or isinstance(op, View | Cast)
    if not (keeps_sign and value.dtype.is_float and depth):
        return False
    return all(never_negative(operand, depth - 1) for operand in operands)
