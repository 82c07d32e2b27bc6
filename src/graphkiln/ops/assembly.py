"""Operators that put whole tensors together."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, Op, Shape, TensorType
from graphkiln.ops.shape_rules import common_dtype, concrete, with_item


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    moves_data = True

    def infer(self, *parts: TensorType) -> TensorType:
        if len({with_item(part.shape, self.axis, 0) for part in parts}) != 1:
            raise ModelError(f"shapes differ outside axis {self.axis}: {', '.join(map(str, parts))}")
        length = sum(part.shape[self.axis] for part in parts)
        return TensorType(common_dtype(*parts), with_item(parts[0].shape, self.axis, length))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds a tensor with a scalar. The amounts are not negative."""

    before: Shape
    after: Shape

    moves_data = True

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        if fill.rank or not x.rank == len(self.before) == len(self.after):
            raise ModelError(f"cannot pad {x} by {list(self.before)} and {list(self.after)} with {fill}")
        shape = tuple(map(sum, zip(self.before, x.shape, self.after, strict=True)))
        return TensorType(common_dtype(x, fill), shape)

    def evaluate(self, x: Array, fill: Array) -> Array:
        before, after = concrete(self.before), concrete(self.after)
        result = np.full([sum(parts) for parts in zip(before, x.shape, after, strict=True)], fill, x.dtype)
        result[tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))] = x
        return result
