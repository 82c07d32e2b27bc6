"""Arithmetic on the strides of tensors whose sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from graphkiln.ir import Dim, Shape, Symbol, dims

_NOMINAL_SIZE = 200  # of an open axis: more than a vector, and like a sentence's length or an image's side
_LEAST_QUOTIENT = 4  # of an open size: a model that divides its samples by 320 is given more than 200


@lru_cache(maxsize=512)
def nominal(dim: Dim) -> int:
    """A typical magnitude. It guides choices that affect only speed."""
    return abs(_typical(dim))


def _typical(dim: Dim) -> int:
    if isinstance(dim, int):
        return dim
    if isinstance(dim, Symbol):
        return _NOMINAL_SIZE
    if isinstance(dim, dims.Call):
        value = dim.function(_typical(dim.a), _typical(dim.b))
        assert isinstance(value, int)
        return max(value, _LEAST_QUOTIENT) if dim.function is dims.floor_div else value
    return sum(factor * math.prod(map(_typical, atoms)) for atoms, factor in dim.terms.items())


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """`order` lists the axes from outermost to innermost. An axis of size 1 always has stride 0."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = 0 if shape[axis] == 1 else step
        step = step * shape[axis]
    return tuple(strides)


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides that walk the same elements in the same order, or None if there are none."""
    if [size for size in shape if size != 1] == [size for size in new_shape if size != 1]:
        kept = (stride for size, stride in zip(shape, strides, strict=True) if size != 1)
        return tuple(0 if size == 1 else next(kept) for size in new_shape)
    runs: list[tuple[Dim, Dim]] = []  # size and stride of each stretch that is evenly spaced
    for size, stride in zip(shape, strides, strict=True):
        if size != 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    left, step = runs.pop() if runs else (1, 0)
    result = []
    for size in reversed(new_shape):
        if left == 1 and runs:
            left, step = runs.pop()
        result.append(0 if size == 1 else step)
        step = step * size
        if runs:  # the outermost run takes whatever remains, since the totals are known to agree
            quotient = dims.exact_quotient(left, size)
            if quotient is None:
                return None
            left = quotient
    return None if runs else tuple(reversed(result))


def order_of(strides: Sequence[Dim]) -> tuple[int, ...]:
    """The axes from outermost to innermost. Those with stride 0 keep their places."""
    moving = [axis for axis, stride in enumerate(strides) if stride != 0]
    ranked = iter(sorted(moving, key=lambda axis: -nominal(strides[axis])))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(strides)))


def with_innermost(order: Iterable[int], axis: int) -> tuple[int, ...]:
    return (*(other for other in order if other != axis), axis)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
