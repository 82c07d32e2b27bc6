"""Operators that work on each element alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, Dim, DType, Op, TensorType, dims
from graphkiln.ops.functions import FUNCTIONS, ORDERED
from graphkiln.ops.shape_rules import common_dtype, common_shape, concrete


def widened(x: Array) -> Array:
    """In the type that arithmetic on it is carried out in."""
    return x.astype(DType.of(x.dtype).wide.numpy, copy=False)


@dataclass(frozen=True)
class Elementwise(Op):
    """One of `FUNCTIONS`. Operands have the same rank, and axes of size 1 broadcast."""

    function: str

    def infer(self, *operands: TensorType) -> TensorType:
        function = FUNCTIONS[self.function]
        assert len(operands) == function.arity
        is_select = self.function == "select"
        if is_select and operands[0].dtype is not DType.BOOL:
            raise ModelError(f"the condition must be bool, not {operands[0].dtype}")
        dtype = common_dtype(*(operands[1:] if is_select else operands))
        if dtype.kind not in function.kinds:
            raise ModelError(f"{self.function} is not defined for {dtype}")
        shape = common_shape(*(operand.shape for operand in operands))
        return TensorType(DType.BOOL if function.gives_bool else dtype, shape)

    def evaluate(self, *operands: Array) -> Array:
        return FUNCTIONS[self.function].compute(*map(widened, operands))

    def evaluate_symbolic(self, *inputs: Array) -> Array | None:
        symbolic = FUNCTIONS[self.function].symbolic
        if symbolic is None:
            return None
        result = np.asarray(np.frompyfunc(symbolic, len(inputs), 1)(*inputs), object)
        return None if any(element is None for element in result.flat) else result

    def __str__(self) -> str:
        return self.function


@dataclass(frozen=True)
class Cast(Op):
    """Converts between numeric types and bool. Floats round to the nearest, and do not saturate.

    A float becomes an integer by truncating, saturating at 64 bits (NaN gives 0), and then wrapping.
    """

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        if not {x.dtype.kind, self.dtype.kind} <= ORDERED:
            raise ModelError(f"cannot convert {x.dtype} to {self.dtype}")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        source, x = DType.of(x.dtype), widened(x)
        if source.is_float and self.dtype.is_integer:
            whole = DType.UINT64 if self.dtype is DType.UINT64 else DType.INT64
            low, high = whole.extremes
            x = np.where(x >= high, high, np.maximum(np.nan_to_num(x), low).astype(whole.numpy))
        elif source.bits < 8:
            x = x.astype(np.int8 if source.is_integer else np.float32)
        return x.astype(self.dtype.numpy)

    def evaluate_symbolic(self, *inputs: Array) -> Array | None:
        if self.dtype is DType.BOOL:
            return np.frompyfunc(lambda dim: 1 - dims.equal(dim, 0), 1, 1)(inputs[0])
        return inputs[0]  # exporters cast sizes to int32 on the understanding that they fit


@dataclass(frozen=True)
class Bitcast(Op):
    """Reads each element's bits as another type of the same width."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype.bits != self.dtype.bits or DType.STRING in (x.dtype, self.dtype):
            raise ModelError(f"cannot reinterpret {x.dtype} as {self.dtype}")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return x.view(self.dtype.numpy)


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ... up to `size`."""

    size: Dim

    def infer(self) -> TensorType:
        return TensorType(DType.INT64, (self.size,))

    def evaluate(self) -> Array:
        return np.arange(*concrete([self.size]), dtype=np.int64)
