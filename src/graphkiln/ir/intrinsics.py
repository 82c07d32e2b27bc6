"""The operators that tie tensors to constants and to symbols. The builder itself emits them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphkiln.errors import GuardFailed, InputError, ModelError
from graphkiln.ir.dims import Dim, Symbol
from graphkiln.ir.dtypes import DType
from graphkiln.ir.op import Array, Bindings, Op
from graphkiln.ir.types import TensorType


@dataclass(frozen=True, eq=False)
class Constant(Op):
    array: Array

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def infer(self) -> TensorType:
        return TensorType(DType.of(self.array.dtype), self.array.shape)

    def evaluate(self) -> Array:
        return self.array

    def __str__(self) -> str:
        return f"Constant({self.array.ravel().tolist() if self.array.size <= 8 else '...'})"


@dataclass(frozen=True)
class Sizes(Op):
    """A small tensor whose elements are dimensions."""

    values: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> Array:
        wrapped = [value % 2**64 for value in self.values]
        return np.array(wrapped, np.uint64).view(np.int64).astype(self.dtype.numpy).reshape(self.shape)


@dataclass(frozen=True)
class ReadSizes(Op):
    """Binds a symbol to each element of an int64 tensor, clamped to the symbol's bounds."""

    symbols: tuple[Symbol, ...]

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.symbols

    def infer(self, x: TensorType) -> tuple[()]:
        if x != TensorType(DType.INT64, (len(self.symbols),)):
            raise ModelError(f"cannot read {len(self.symbols)} sizes from {x}")
        return ()

    def run(self, sizes: Bindings, inputs: Sequence[Any]) -> tuple[()]:
        for symbol, value in zip(self.symbols, inputs[0].tolist(), strict=True):
            sizes[symbol] = min(max(value, symbol.low), symbol.high)
        return ()


@dataclass(frozen=True)
class Require(Op):
    """Stops the run unless `a relation b`. The message's `{}` fields show the dimensions in `shown`.

    The failure of a `guard` is no error: it calls for another variant of the code.
    """

    a: Dim
    relation: Literal["==", "<="]
    b: Dim
    message: str
    shown: tuple[Dim, ...] = ()
    guard: bool = False

    def infer(self) -> tuple[()]:
        return ()

    def evaluate(self) -> tuple[()]:
        gap = self.b - self.a
        assert isinstance(gap, int)
        if gap < 0 or (gap > 0 and self.relation == "=="):
            raise (GuardFailed if self.guard else InputError)(self.message.format(*self.shown))
        return ()
