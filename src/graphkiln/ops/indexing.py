"""Reading and writing at indices that are data.

Both operators take an integer tensor for each of some consecutive axes, starting at `axis`. These tensors
broadcast against each other, as in NumPy's `x[:, i, j]`. A negative index counts from the end, and one that
is out of range stops the run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphkiln.errors import InputError, ModelError
from graphkiln.ir import Array, Op, Shape, TensorType
from graphkiln.ops.functions import FUNCTIONS
from graphkiln.ops.shape_rules import common_dtype, common_shape

OUT_OF_RANGE = "index {} is out of range for an axis of size {}"


def indexed_shape(x: TensorType, axis: int, indices: Sequence[TensorType]) -> Shape:
    if not indices or axis + len(indices) > x.rank:
        raise ModelError(f"cannot index {len(indices)} axes of {x}, starting at axis {axis}")
    for index in indices:
        if not index.dtype.is_integer:
            raise ModelError(f"indices must be integers, not {index.dtype}")
    middle = common_shape(*(index.shape for index in indices))
    return (*x.shape[:axis], *middle, *x.shape[axis + len(indices) :])


def _subscript(x: Array, axis: int, indices: Sequence[Array]) -> tuple[Any, ...]:
    for index, size in zip(indices, x.shape[axis:], strict=False):
        if (outside := index[(index < -size) | (index >= size)]).size:
            raise InputError(OUT_OF_RANGE.format(outside[0], size))
    return (*[slice(None)] * axis, *indices, ...)


@dataclass(frozen=True)
class Gather(Op):
    axis: int

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return TensorType(x.dtype, indexed_shape(x, self.axis, indices))

    def evaluate(self, x: Array, *indices: Array) -> Array:
        return x[_subscript(x, self.axis, indices)]

    def evaluate_symbolic(self, *inputs: Array) -> Array | None:
        x, *indices = inputs
        if not all(isinstance(element, int) for index in indices for element in index.flat):
            return None
        return self.evaluate(x, *(index.astype(np.int64) for index in indices))


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of `x` with `updates` written, or combined with what is there, in row-major order."""

    axis: int
    combine: Literal["add", "mul", "max", "min"] | None = None

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        if updates.shape != (shape := indexed_shape(x, self.axis, indices)):
            raise ModelError(f"the updates have shape {list(updates.shape)}, not {list(shape)}")
        return TensorType(common_dtype(x, updates), x.shape)

    def evaluate(self, x: Array, updates: Array, *indices: Array) -> Array:
        result, subscript = x.copy(), _subscript(x, self.axis, indices)
        if self.combine is None:
            result[subscript] = updates
        else:
            ufunc: Any = FUNCTIONS[self.combine].compute
            ufunc.at(result, subscript, updates)
        return result
