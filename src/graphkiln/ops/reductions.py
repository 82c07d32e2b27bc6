"""Operators that combine or order the elements along axes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, Dim, DType, Op, TensorType
from graphkiln.ops.elementwise import widened
from graphkiln.ops.functions import FUNCTIONS
from graphkiln.ops.shape_rules import concrete, with_item

Combiner: TypeAlias = Literal["add", "mul", "max", "min"]


def identity_of(combine: Combiner, dtype: DType) -> Any:
    lowest, highest = dtype.extremes
    return {"add": 0, "mul": 1, "max": lowest, "min": highest}[combine]


def _require_kind(combine: str, x: TensorType) -> None:
    if x.dtype.kind not in FUNCTIONS[combine].kinds:
        raise ModelError(f"{combine} is not defined for {x.dtype}")


@dataclass(frozen=True)
class Reduce(Op):
    """The reduced axes stay, with size 1. Narrow floats accumulate in float32."""

    combine: Combiner
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        _require_kind(self.combine, x)
        return TensorType(x.dtype, tuple(1 if axis in self.axes else dim for axis, dim in enumerate(x.shape)))

    def evaluate(self, x: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combine].compute
        x = widened(x)
        initial = identity_of(self.combine, DType.of(x.dtype))
        total = np.float64 if x.dtype.kind == "f" else x.dtype
        return ufunc.reduce(x, self.axes, total, keepdims=True, initial=initial)

    def evaluate_symbolic(self, *inputs: Array) -> Array | None:
        symbolic = FUNCTIONS[self.combine].symbolic
        (x,) = inputs
        if symbolic is None or not x.size:
            return None
        for axis in self.axes:
            x = np.frompyfunc(symbolic, 2, 1).reduce(x, axis, keepdims=True)
        return x


@dataclass(frozen=True)
class Cumulative(Op):
    """Each element combined with all before it along the axis."""

    combine: Combiner
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        _require_kind(self.combine, x)
        return x

    def evaluate(self, x: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combine].compute
        return ufunc.accumulate(widened(x), self.axis)


@dataclass(frozen=True)
class Sort(Op):
    """The positions of the first `count` elements in sorted order. It is stable, and NaN is the largest."""

    axis: int
    count: Dim
    descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        _require_kind("lt", x)
        return TensorType(DType.INT64, with_item(x.shape, self.axis, self.count))

    def evaluate(self, x: Array) -> Array:
        x = np.moveaxis(widened(x), self.axis, -1)
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        (count,) = concrete([self.count])
        return np.moveaxis(order[..., :count], -1, self.axis)
