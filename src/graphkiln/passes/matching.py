"""Questions that rules ask about values."""

from __future__ import annotations

from typing import Any

from graphkiln.ir import Value
from graphkiln.ops import Broadcast, Elementwise, View


def function_of(value: Value) -> str | None:
    """The name of the elementwise function that gives a value, if one does."""
    op = value.producer.op
    return op.function if isinstance(op, Elementwise) else None


def operands_of(value: Value, function: str) -> tuple[Value, ...]:
    """The operands of `function`, if that is what gives the value. Otherwise, none."""
    return value.producer.inputs if function_of(value) == function else ()


def either_order(operands: tuple[Value, ...]) -> list[tuple[Value, ...]]:
    return [operands, operands[::-1]] if operands else []


def input_of(value: Value, kind: type) -> Value | None:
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
