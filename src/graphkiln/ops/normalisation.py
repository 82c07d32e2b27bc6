"""Softmax and normalisation. A scale and a bias are separate, elementwise nodes."""

from __future__ import annotations

from collections.abc import Sequence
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


def log_of_total(g: Builder, shifted: Value, axes: Sequence[int]) -> Value:
    """`log(sum(exp(shifted)))`, where the peak is 0. Its term of 1 is kept from swamping the rest."""
    is_peak = g.apply("eq", shifted, 0)
    ties = g.reduce("add", g.cast(is_peak, shifted.dtype), axes) - 1
    return g.apply("log1p", g.reduce("add", g.where(is_peak, 0, g.apply("exp", shifted)), axes) + ties)


@dataclass(frozen=True)
class LogSoftmax(Composite):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return _same_floats(x)

    def decompose(self, g: Builder, x: Value) -> Value:
        wide = g.widen(x)
        shifted = wide - g.reduce("max", wide, [self.axis])
        return g.cast(shifted - log_of_total(g, shifted, [self.axis]), x.dtype)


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
