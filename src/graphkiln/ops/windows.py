"""Convolution and pooling. Tensors are `[batch, channels, *space]`, as in ONNX."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.ir import DType, Operand, Shape, TensorType, Value, dims
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.reductions import identity_of


@dataclass(frozen=True)
class Window:
    """Tap `k` of output `o` reads position `o * stride + k * dilation - before`; outside is padding."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    output: Shape

    @property
    def rank(self) -> int:
        return len(self.kernel)

    def overhang(self, space: Shape) -> Shape:
        """How far past the end of each axis the last window reaches. It may be negative."""
        fields = zip(self.kernel, self.strides, self.dilations, self.before, self.output, space, strict=True)
        return tuple(
            (output - 1) * stride + (kernel - 1) * dilation + 1 - before - size
            for kernel, stride, dilation, before, output, size in fields
        )

    def taps(self, g: Builder, x: Value, fill: Operand) -> Iterator[tuple[tuple[int, ...], Value]]:
        """Each position in the kernel, with the elements that it meets."""
        after = (dims.maximum(amount, 0) for amount in self.overhang(x.shape[2:]))
        padded = g.pad(x, (0, 0, *self.before), (0, 0, *after), fill)
        for tap in itertools.product(*map(range, self.kernel)):
            starts = (k * dilation for k, dilation in zip(tap, self.dilations, strict=True))
            yield tap, g.strided(padded, (0, 0, *starts), (1, 1, *self.strides), (*x.shape[:2], *self.output))

    def cropped(self, g: Builder, x: Value) -> tuple[Window, Value]:
        """With negative padding taken off the input instead, since a convolution's kernels allow none."""
        for axis, before in enumerate(self.before, 2):
            if not dims.known_le(0, before):
                skipped = dims.clamp(-before, 0, x.shape[axis])
                x = g.narrow(x, axis, skipped, x.shape[axis] - skipped)
        return replace(self, before=tuple(dims.maximum(before, 0) for before in self.before)), x

    def check(self, x: TensorType) -> None:
        if {len(self.strides), len(self.dilations), len(self.before), x.rank - 2} != {self.rank}:
            raise ModelError(f"a window of {self.rank} axes does not suit {x}")
        if min(*self.kernel, *self.strides, *self.dilations) < 1:
            raise ModelError("kernel sizes, strides and dilations must be positive")


@dataclass(frozen=True)
class Conv(Composite):
    """Weights are `[outputs, channels / groups, *kernel]`. The types are as for `MatMul`."""

    window: Window
    groups: int
    dtype: DType

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        self.window.check(x)
        if weights.shape[2:] != self.window.kernel or x.shape[1] != weights.shape[1] * self.groups:
            raise ModelError(f"weights {weights} in {self.groups} group(s) do not suit {x}")
        return TensorType(self.dtype, (x.shape[0], weights.shape[0], *self.window.output))

    def decompose(self, g: Builder, x: Value, weights: Value) -> Value:
        batch, (outputs, depth), space = x.shape[0], weights.shape[:2], self.window.output
        products = (
            g.matmul(
                g.reshape(weights[(..., *tap)], (self.groups, outputs // self.groups, depth)),
                g.reshape(met, (batch, self.groups, depth, dims.product(space))),
                self.dtype.wide,
            )
            for tap, met in self.window.taps(g, x, 0)
        )
        return g.cast(g.reshape(reduce(Value.__add__, products), (batch, outputs, *space)), self.dtype)


@dataclass(frozen=True)
class Pool(Composite):
    """The sum or the maximum of each window. Padding takes no part."""

    combine: Literal["add", "max"]
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        self.window.check(x)
        return TensorType(x.dtype, (*x.shape[:2], *self.window.output))

    def decompose(self, g: Builder, x: Value) -> Value:
        taps = self.window.taps(g, g.widen(x), identity_of(self.combine, x.dtype))
        return g.cast(reduce(partial(g.apply, self.combine), (met for _, met in taps)), x.dtype)
