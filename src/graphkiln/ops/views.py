"""Operators that a target can turn into index arithmetic. The builder checks their sizes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, Op, Shape, TensorType
from graphkiln.ops.shape_rules import concrete


@dataclass(frozen=True)
class View(Op):
    moves_data = True


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(concrete(self.shape))


@dataclass(frozen=True)
class Transpose(View):
    """Axis `i` of the result is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(x.rank)):
            raise ModelError(f"{list(self.order)} is not a permutation of {x.rank} axes")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Broadcast(View):
    """Keeps the rank. An axis repeats if its size is 1, even where only a run shows that it is."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        if x.rank != len(self.shape):
            raise ModelError(f"cannot broadcast {x} to {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, concrete(self.shape))


@dataclass(frozen=True)
class Slice(View):
    """Element `i` along an axis is the input's element `start + i * step`."""

    starts: Shape
    steps: Shape
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        if not x.rank == len(self.starts) == len(self.steps) == len(self.shape):
            raise ModelError(f"cannot take a slice of shape {list(self.shape)} from {x}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        starts, steps, shape = map(concrete, (self.starts, self.steps, self.shape))
        for axis, (start, step, size) in enumerate(zip(starts, steps, shape, strict=True)):
            others = (slice(None),) * axis
            x = x[(*others, slice(start, None, step))][(*others, slice(size))]
        return x
