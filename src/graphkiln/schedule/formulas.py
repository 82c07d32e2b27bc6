"""Tensors that are not computed yet. A view of one changes only the strides of its loads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphkiln.ir import Array, Dim, DType, Origin, Shape, dims
from graphkiln.ops import FUNCTIONS
from graphkiln.ops.shape_rules import common_shape, concrete, with_item
from graphkiln.schedule.expressions import (
    Apply,
    Buffer,
    Expression,
    Literal,
    Load,
    Lookup,
    loads,
    map_loads,
    walk,
)
from graphkiln.schedule.strides import dense_strides, inverse, nominal, order_of, reshaped_strides

_MAX_REPEATED_WEIGHTS = 1 << 27  # a few bytes of a model can broadcast a constant to any size


@dataclass(frozen=True)
class Formula:
    shape: Shape
    expression: Expression

    @staticmethod
    def of(buffer: Buffer, order: Sequence[int] | None = None) -> Formula:
        return Formula(buffer.shape, Load(buffer, 0, dense_strides(buffer.shape, order)))

    @staticmethod
    def filled(shape: Shape, value: Any, dtype: DType) -> Formula:
        return Formula(shape, Literal(value, dtype))

    @staticmethod
    def constant(array: Array) -> Formula:
        """Keeps the array's own layout, so that a transposed weight is not copied."""
        order = order_of(array.strides)
        stored = array.transpose(order)
        return Formula.of(Buffer(DType.of(array.dtype), stored.shape, stored)).transposed(inverse(order))

    @property
    def dtype(self) -> DType:
        return self.expression.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def parts(self) -> list[Expression]:
        return list(walk(self.expression))

    @property
    def is_stored(self) -> bool:
        """Whether it is a plain strided view of a buffer."""
        load = self.expression
        return isinstance(load, Load) and load.buffer is not None and not load.lookups

    @property
    def load(self) -> Load:
        assert isinstance(self.expression, Load)
        return self.expression

    @property
    def buffer(self) -> Buffer:
        assert self.load.buffer
        return self.load.buffer

    @property
    def strides(self) -> Shape:
        return self.load.strides

    def is_contiguous_along(self, axis: int) -> bool:
        return self.is_stored and (self.shape[axis] == 1 or self.strides[axis] == 1)

    def array(self) -> Array | None:
        """Its elements, if it is a fixed view of a constant, and so may be packed as a weight."""
        stored = self.buffer.contents.size if self.is_stored and self.buffer.contents is not None else 0
        if not dims.known_le(dims.product(self.shape), max(stored, _MAX_REPEATED_WEIGHTS)):
            return None
        if isinstance(self.expression, Literal) and all(isinstance(size, int) for size in self.shape):
            return np.broadcast_to(np.array(self.expression.value, self.dtype.numpy), concrete(self.shape))
        if not self.is_stored or (contents := self.buffer.contents) is None:
            return None
        if not all(isinstance(dim, int) for dim in (self.load.offset, *self.shape, *self.strides)):
            return None
        offset, *strides = concrete((self.load.offset, *self.strides))
        steps = [stride * contents.itemsize for stride in strides]
        raw = np.ascontiguousarray(contents).reshape(-1).view(f"u{contents.itemsize}")[offset:]
        return np.lib.stride_tricks.as_strided(raw, concrete(self.shape), steps).view(contents.dtype)

    def order(self) -> tuple[int, ...]:
        """The order of axes in memory of the largest tensor that it reads."""
        walks = [_walk_strides(load) for load in loads(self.expression) if load.buffer]

        def extent(strides: Shape) -> int:
            return math.prod(nominal(n) for n, stride in zip(self.shape, strides, strict=True) if stride != 0)

        return order_of(max(walks, key=extent, default=(0,) * self.rank))

    def restrided(
        self, shape: Sequence[Dim], change: Callable[[Dim, Shape], tuple[Dim, Sequence[Dim]]]
    ) -> Formula:
        """The view in which each load's offset and strides become `change(offset, strides)`."""

        def move(load: Load) -> Load:
            offset, strides = change(load.offset, load.strides)
            steps = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
            return Load(load.buffer, offset, steps, load.lookups)

        return Formula(tuple(shape), map_loads(self.expression, move))

    def transposed(self, order: Sequence[int]) -> Formula:
        if tuple(order) == tuple(range(self.rank)):
            return self
        shape = [self.shape[axis] for axis in order]
        return self.restrided(shape, lambda offset, strides: (offset, [strides[axis] for axis in order]))

    def broadcast(self, shape: Shape) -> Formula:
        unsure = [have not in (1, want) for have, want in zip(self.shape, shape, strict=True)]
        if not any(unsure):
            return Formula(shape, self.expression)
        moves = [
            dims.minimum(size - 1, 1) if flag else 1 for size, flag in zip(self.shape, unsure, strict=True)
        ]
        return self.restrided(shape, lambda offset, strides: (offset, _times(strides, moves)))

    def sliced(self, starts: Sequence[Dim], steps: Sequence[Dim], shape: Sequence[Dim]) -> Formula:
        return self.restrided(
            shape, lambda at, strides: (at + sum(_times(strides, starts)), _times(strides, steps))
        )

    def narrowed(self, axis: int, start: Dim, size: Dim) -> Formula:
        starts = with_item((0,) * self.rank, axis, start)
        return self.sliced(starts, (1,) * self.rank, with_item(self.shape, axis, size))

    def item(self, index: Dim) -> Formula:
        """One position along the first axis."""
        return self.restrided(self.shape[1:], lambda at, strides: (at + index * strides[0], strides[1:]))

    def reshaped(self, shape: Sequence[Dim]) -> Formula | None:
        """None if some load's elements are not evenly spaced in the new shape."""
        shape = tuple(shape)
        if shape == self.shape:
            return self
        new = {
            load.strides: reshaped_strides(self.shape, load.strides, shape) for load in loads(self.expression)
        }
        if None in new.values():
            return None
        return self.restrided(shape, lambda offset, strides: (offset, new[strides] or ()))

    def viewed(self, shape: Sequence[Dim]) -> Formula:
        """A reshape that cannot fail: of a dense tensor, or one that only splits axes."""
        result = self.reshaped(shape)
        assert result is not None
        return result

    def gathered(self, axis: int, indices: Sequence[Formula], origin: Origin) -> Formula:
        end = axis + len(indices)
        middle = common_shape(*(index.shape for index in indices))
        before, after = (1,) * axis, (1,) * (self.rank - end)
        placed = [index.viewed((*before, *index.shape, *after)).expression for index in indices]

        def look_up(load: Load) -> Load:
            lookups = zip(placed, self.shape[axis:end], load.strides[axis:end], strict=True)
            strides = (*load.strides[:axis], *(0,) * len(middle), *load.strides[end:])
            added = tuple(Lookup(index, size, stride, origin) for index, size, stride in lookups)
            return Load(load.buffer, load.offset, strides, load.lookups + added)

        shape = (*self.shape[:axis], *middle, *self.shape[end:])
        return Formula(shape, map_loads(self.expression, look_up))

    def cast(self, dtype: DType) -> Formula:
        if dtype is self.dtype:
            return self
        return Formula(self.shape, Apply("cast", (self.expression,), dtype))


def apply(function: str, *operands: Formula, origin: Origin = ()) -> Formula:
    dtype = DType.BOOL if FUNCTIONS[function].gives_bool else operands[-1].dtype
    shape = common_shape(*(operand.shape for operand in operands))
    return Formula(shape, Apply(function, tuple(operand.expression for operand in operands), dtype, origin))


def coalesced(
    formulas: Sequence[Formula], groups: Sequence[Sequence[int]]
) -> tuple[list[Formula], list[int]]:
    """The formulas with the axes of `groups`, in that order, and neighbours merged where all loads allow.

    Axes of size 1 are dropped, but each group keeps at least one. Also gives the groups' new ranks.
    """
    shape = formulas[0].shape
    walks = {load.strides for load in loads(*(formula.expression for formula in formulas))}
    sizes: list[Dim] = []
    sources: list[int | None] = []  # the innermost old axis of each new one
    ranks = []
    for group in groups:
        first = len(sizes)
        for axis in (axis for axis in group if shape[axis] != 1):
            outer = sources[-1] if len(sizes) > first else None
            if outer is not None and all(strides[outer] == strides[axis] * shape[axis] for strides in walks):
                sizes[-1], sources[-1] = sizes[-1] * shape[axis], axis
            else:
                sizes.append(shape[axis])
                sources.append(axis)
        if len(sizes) == first:
            sizes.append(1)
            sources.append(None)
        ranks.append(len(sizes) - first)

    def pick(offset: Dim, strides: Shape) -> tuple[Dim, list[Dim]]:
        return offset, [0 if axis is None else strides[axis] for axis in sources]

    return [formula.restrided(sizes, pick) for formula in formulas], ranks


def _times(a: Sequence[Dim], b: Sequence[Dim]) -> list[Dim]:
    return [x * y for x, y in zip(a, b, strict=True)]


def _walk_strides(load: Load) -> Shape:
    """Its strides, where an axis that moves a lookup counts as moving by the lookup's stride."""
    strides = list(load.strides)
    for lookup in load.lookups:
        for inner in loads(lookup.index):
            for axis, stride in enumerate(_walk_strides(inner)):
                if stride != 0 and strides[axis] == 0:
                    strides[axis] = lookup.stride
    return tuple(strides)
