"""Matrix multiplication."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, DType, Op, TensorType
from graphkiln.ops.functions import NUMBERS
from graphkiln.ops.shape_rules import common_shape


@dataclass(frozen=True)
class MatMul(Op):
    """`[..., M, K] @ [..., K, N]`, of equal rank; leading axes of size 1 broadcast.

    Each operand has a type of its own. Products are summed in `dtype.wide`, and the result is a `dtype`.
    """

    dtype: DType

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if not {a.dtype.kind, b.dtype.kind} <= NUMBERS or min(a.rank, b.rank) < 2:
            raise ModelError(f"cannot multiply {a} by {b}")
        if a.shape[-1] != b.shape[-2]:
            raise ModelError(f"the inner sizes of {a} and {b} differ")
        return TensorType(self.dtype, (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Array:
        total = self.dtype.wide.numpy
        return np.matmul(a.astype(total, copy=False), b.astype(total, copy=False))
