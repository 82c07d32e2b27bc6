"""Operators whose results have a size that depends on the data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, DType, Op, Symbol, TensorType


@dataclass(frozen=True)
class Counted(Op):
    count: Symbol

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.count,)


@dataclass(frozen=True)
class NonZero(Counted):
    """The positions of the true elements of a vector."""

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype is not DType.BOOL or x.rank != 1:
            raise ModelError(f"expected a vector of bools, not {x}")
        return TensorType(DType.INT64, (self.count,))

    def evaluate(self, x: Array) -> Array:
        return np.flatnonzero(x)
