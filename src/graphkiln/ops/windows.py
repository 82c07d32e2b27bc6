"""Convolution and pooling. Tensors are `[batch, channels, *space]`, as in ONNX."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.ir import DType, Operand, Shape, TensorType, Value, dims
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.reductions import identity_of
from graphkiln.ops.shape_rules import common_dtype, with_item

MAX_SPREAD = 1 << 20  # of a transposed convolution, whose weights are laid out with a zero for each gap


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
class ConvTranspose(Composite):
    """Tap `k` of input `i` adds to output `i * stride + k * dilation - before`.

    Weights are `[channels, outputs / groups, *kernel]`.
    """

    window: Window
    groups: int

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        self.window.check(x)
        if weights.shape[2:] != self.window.kernel or x.shape[1] != weights.shape[0]:
            raise ModelError(f"weights {weights} do not suit {x}")
        fields = zip(self.window.kernel, self.window.dilations, self.window.strides, strict=True)
        if (
            math.prod(max((size - 1) * dilation + 1, stride) for size, dilation, stride in fields)
            > MAX_SPREAD
        ):
            raise ModelError(
                f"its strides and dilated kernel cover more than the limit of {MAX_SPREAD} places"
            )
        shape = (x.shape[0], weights.shape[1] * self.groups, *self.window.output)
        return TensorType(common_dtype(x, weights), shape)

    def decompose(self, g: Builder, x: Value, weights: Value) -> Value:
        """One convolution gives every phase of the strides as channels, which are then interleaved."""
        window, rank = self.window, self.window.rank
        outputs = weights.shape[1] * self.groups
        phased = self._phase_weights(g, weights)
        kernel = tuple(size for size in phased.shape[2:] if isinstance(size, int))
        fields = list(zip(window.before, window.strides, window.output, kernel, strict=True))
        cells = tuple(dims.ceil_div(before % stride + size, stride) for before, stride, size, _ in fields)
        reach = tuple(taps - 1 - before // stride for before, stride, _, taps in fields)
        ones = (1,) * rank
        y = g.emit(Conv(Window(kernel, ones, ones, reach, cells), self.groups, x.dtype), x, phased)
        phase_axes = range(2, 2 + rank)
        y = g.reshape(y, (x.shape[0], self.groups, *window.strides, weights.shape[1], *cells))
        woven = itertools.chain.from_iterable((axis + rank + 1, axis) for axis in phase_axes)
        y = g.transpose(y, (0, *woven, 1, 2 + rank))  # channels last, which is how convolutions keep them
        space = (count * stride for count, stride in zip(cells, window.strides, strict=True))
        y = g.move_axis(g.reshape(y, (x.shape[0], *space, outputs)), -1, 1)
        starts = (0, 0, *(before % stride for before, stride, _, _ in fields))
        return g.strided(y, starts, (1, 1, *ones), (x.shape[0], outputs, *window.output))

    def _phase_weights(self, g: Builder, weights: Value) -> Value:
        """`[groups * phases * outputs per group, channels per group, *taps]`."""
        window, rank = self.window, self.window.rank
        channels, outputs = weights.shape[:2]
        taps = []
        fields = zip(window.kernel, window.strides, window.dilations, strict=True)
        for axis, (size, stride, dilation) in enumerate(fields, 2):
            span = (size - 1) * dilation + 1
            taps.append(-(-span // stride))
            offsets = [tap * stride + phase for tap in reversed(range(taps[-1])) for phase in range(stride)]
            # A place between the taps, or past them, takes a zero that is added at position `size`.
            sources = [min(size, at // dilation) if at % dilation == 0 else size for at in offsets]
            none = (0,) * weights.rank
            with_zero = g.pad(weights, none, with_item(none, axis, 1)) if size in sources else weights
            weights = g.gather(with_zero, axis, g.constant(sources))
        split = itertools.chain.from_iterable(zip(taps, window.strides, strict=True))
        weights = g.reshape(weights, (self.groups, channels // self.groups, outputs, *split))
        weights = g.transpose(weights, (0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)))
        phases = math.prod(window.strides)
        return g.reshape(weights, (self.groups * phases * outputs, channels // self.groups, *taps))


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
