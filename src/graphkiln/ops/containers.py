"""Operators that make sequences and optionals.

Their readers look through them while the graph is built, so one that stays inside a model is never made.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

from graphkiln.errors import ModelError
from graphkiln.ir import Array, DType, Op, OptionalType, SequenceType, TensorType, Type

MAX_LISTED_ITEMS = 512  # a longer sequence is left to the run, since each change would copy the list


@dataclass(frozen=True)
class MakeSequence(Op):
    dtype: DType

    def infer(self, *items: Type) -> SequenceType:
        return reduce(common_sequence, map(sequence_of, items), SequenceType(self.dtype, is_empty=True))

    def evaluate(self, *items: Array) -> list[Array]:
        return list(items)


@dataclass(frozen=True)
class Unstack(Op):
    """The sequence of a tensor's slices along its first axis."""

    def infer(self, x: TensorType) -> SequenceType:
        return SequenceType(x.dtype, x.shape[1:])

    def evaluate(self, x: Array) -> list[Array]:
        return [x[position, ...] for position in range(len(x))]


@dataclass(frozen=True)
class MakeOptional(Op):
    """It is empty if it has no input."""

    element: TensorType | SequenceType

    def infer(self, *content: Type) -> OptionalType:
        return OptionalType(self.element)

    def evaluate(self, content: Any = None) -> Any:
        return content


def sequence_of(item: Type) -> SequenceType:
    if not isinstance(item, TensorType):
        raise ModelError(f"a sequence holds tensors, not {item}")
    return SequenceType(item.dtype, item.shape)


def common_sequence(a: SequenceType, b: SequenceType) -> SequenceType:
    """The type of a sequence that may hold the items of both."""
    if a.element != b.element:
        raise ModelError(f"element types differ: {a.element}, {b.element}")
    if a.is_empty or b.is_empty:
        return b if a.is_empty else a
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return SequenceType(a.element)
    shared = tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))
    return SequenceType(a.element, shared)
