"""Pieces that several operators' type rules and meanings share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, DType, Shape, TensorType

T = TypeVar("T")


def common_dtype(*types: TensorType) -> DType:
    if any(type.dtype is not types[0].dtype for type in types):
        raise ModelError(f"element types differ: {', '.join(str(type.dtype) for type in types)}")
    return types[0].dtype


def common_shape(*shapes: Shape) -> Shape:
    """The IR's broadcasting: ranks agree, and along each axis the sizes are equal or literally 1."""
    if any(len(shape) != len(shapes[0]) for shape in shapes):
        raise ModelError(f"ranks differ: {', '.join(str(list(shape)) for shape in shapes)}")
    sizes = [set(column) - {1} for column in zip(*shapes, strict=True)]
    if any(len(column) > 1 for column in sizes):
        raise ModelError(f"shapes do not broadcast: {', '.join(str(list(shape)) for shape in shapes)}")
    return tuple(column.pop() if column else 1 for column in sizes)


def with_item(items: Sequence[T], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Sorted, and without repeats."""
    return tuple(sorted({normal_axis(axis, rank) for axis in axes}))


def concrete(dims: Sequence[Dim]) -> tuple[int, ...]:
    """Tells the type checker that, in `evaluate`, dimensions are integers."""
    return cast(tuple[int, ...], tuple(dims))
