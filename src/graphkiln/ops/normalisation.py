"""Softmax and normalisation. A scale and a bias are separate, elementwise nodes."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.ir import TensorType, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite


def _same_floats(x: TensorType) -> TensorType:
    if not x.dtype.is_float:
        raise ModelError(f"expected a floating-point tensor, not {x}")
    return x


@dataclass(frozen=True)
class Softmax(Composite):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return _same_floats(x)

    def decompose(self, g: Builder, x: Value) -> Value:
        wide = g.widen(x)
        powers = g.apply("exp", wide - g.reduce("max", wide, [self.axis]))
        return g.cast(powers / g.reduce("add", powers, [self.axis]), x.dtype)


@dataclass(frozen=True)
class Normalize(Composite):
    """Divides by `sqrt(mean(x * x) + epsilon)` over the axes, after subtracting the mean if `centred`."""

    axes: tuple[int, ...]
    epsilon: float
    centred: bool = True

    def infer(self, x: TensorType) -> TensorType:
        return _same_floats(x)

    def decompose(self, g: Builder, x: Value) -> Value:
        wide = g.widen(x)
        if self.centred:
            wide = wide - g.mean(wide, self.axes)
        return g.cast(wide * (1 / g.apply("sqrt", g.mean(wide * wide, self.axes) + self.epsilon)), x.dtype)
