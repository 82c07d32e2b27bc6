"""Convolutions whose kernel's size is known only to a run: a loop adds up one tap after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphkiln.ir import Dim, Shape, Symbol, TensorType, Value, dims
from graphkiln.ir.dims import MAX_SIZE
from graphkiln.ir.intrinsics import ReadSizes
from graphkiln.ops.builder import Builder
from graphkiln.ops.control import COUNT, Loop
from graphkiln.ops.transposed_convolution import ConvTranspose
from graphkiln.ops.windows import Window

Convolve = Callable[[Value, Value, Window], Value]  # from an input, weights, and a window of one tap


def convolved_by_taps(
    g: Builder, x: Value, weights: Value, window: Window, fill: Value | int, convolve: Convolve
) -> Value:
    """The sizes in `window.kernel` may be symbols. `fill` pads `x`."""
    after = (dims.maximum(amount, 0) for amount in window.overhang(x.shape[2:]))
    padded, ones = g.pad(x, (0, 0, *window.before), (0, 0, *after), fill), (1,) * window.rank
    pointwise = Window(ones, ones, ones, (0,) * window.rank, window.output)

    def term(tap: Value, offsets: Shape) -> Value:
        met = g.strided(padded, (0, 0, *offsets), (1, 1, *window.strides), (*x.shape[:2], *window.output))
        return convolve(met, tap, pointwise)

    return _sum_over_taps(g, weights, window.dilations, term)


def transposed_by_taps(g: Builder, x: Value, weights: Value, window: Window, group: int) -> Value:
    ones = (1,) * window.rank
    space = tuple(
        dims.maximum((n - 1) * step + 1, 0) for n, step in zip(x.shape[2:], window.strides, strict=True)
    )
    spreading = ConvTranspose(Window(ones, window.strides, ones, (0,) * window.rank, space), group)

    def term(tap: Value, offsets: Shape) -> Value:
        before = [offset - cut for offset, cut in zip(offsets, window.before, strict=True)]
        after = [size - first - n for size, first, n in zip(window.output, before, space, strict=True)]
        return g.widen(g.pad(g.emit(spreading, x, tap), (0, 0, *before), (0, 0, *after)))

    return g.cast(_sum_over_taps(g, weights, window.dilations, term), x.dtype)


def _sum_over_taps(
    g: Builder, weights: Value, dilations: Sequence[int], term: Callable[[Value, Shape], Value]
) -> Value:
    """`term` takes the weights of one tap, and how far it lies from the first along each axis."""
    kernel, rank = weights.shape[2:], len(dilations)

    def term_at(position: Sequence[Dim]) -> Value:
        tap = g.strided(weights, (0, 0, *position), (1,) * weights.rank, (*weights.shape[:2], *(1,) * rank))
        return term(tap, tuple(index * step for index, step in zip(position, dilations, strict=True)))

    first = term_at([0] * rank)
    with g.subgraph() as scope:
        trip, total = g.input(COUNT), g.input(TensorType(first.dtype, first.shape))
        indices = [(trip + 1) / dims.product(kernel[axis + 1 :]) % kernel[axis] for axis in range(rank)]
        position = tuple(Symbol("tap", 0, MAX_SIZE, late=True) for _ in kernel)
        g.emit_all(ReadSizes(position), g.stack(indices, 0))
        outputs = [g.constant(True), total + g.with_shape(term_at(position), first.shape)]
    captures = scope.captures(outputs)
    loop = Loop((first.type,), (), scope.close(outputs, captures), 1)
    return g.emit(loop, g.constant(dims.product(kernel) - 1), g.constant(True), first, *captures)
