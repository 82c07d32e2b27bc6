"""Convolutions. If only a run knows the size of the kernel, a loop adds up one tap after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphkiln.ir import Dim, Shape, Symbol, Value, dims
from graphkiln.ir.dims import MAX_SIZE
from graphkiln.ir.intrinsics import ReadSizes
from graphkiln.ops.builder import Builder
from graphkiln.ops.control import counted_loop
from graphkiln.ops.quantisation import IntegerConv
from graphkiln.ops.transposed_convolution import ConvTranspose
from graphkiln.ops.windows import Conv, Window


def is_open(weights: Value) -> bool:
    return not all(isinstance(size, int) for size in weights.shape[2:])


def convolved(g: Builder, op: Conv | IntegerConv, x: Value, weights: Value, *zero_point: Value) -> Value:
    """`op` on its operands. The sizes of its kernel may be symbols."""
    if not is_open(weights):
        return g.emit(op, x, weights, *zero_point)
    window, fill = op.window, zero_point[0] if zero_point else 0
    after = (dims.maximum(amount, 0) for amount in window.overhang(x.shape[2:]))
    padded, ones = g.pad(x, (0, 0, *window.before), (0, 0, *after), fill), (1,) * window.rank
    pointwise = replace(op, window=Window(ones, ones, ones, (0,) * window.rank, window.output))

    def term(tap: Value, offsets: Shape) -> Value:
        met = g.strided(padded, (0, 0, *offsets), (1, 1, *window.strides), (*x.shape[:2], *window.output))
        return g.emit(pointwise, met, tap, *zero_point)

    return _sum_over_taps(g, weights, window.dilations, term)


def convolved_transposed(g: Builder, op: ConvTranspose, x: Value, weights: Value) -> Value:
    if not is_open(weights):
        return g.emit(op, x, weights)
    window, ones = op.window, (1,) * op.window.rank
    space = tuple(
        dims.maximum((n - 1) * step + 1, 0) for n, step in zip(x.shape[2:], window.strides, strict=True)
    )
    spreading = replace(op, window=Window(ones, window.strides, ones, (0,) * window.rank, space))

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

    def add_next(trip: Value, total: Value) -> list[Value]:
        indices = [(trip + 1) / dims.product(kernel[axis + 1 :]) % kernel[axis] for axis in range(rank)]
        position = tuple(Symbol("tap", 0, MAX_SIZE, late=True) for _ in kernel)
        g.emit_all(ReadSizes(position), g.stack(indices, 0))
        return [total + g.with_shape(term_at(position), total.shape)]

    return counted_loop(g, dims.product(kernel) - 1, add_next, term_at([0] * rank))[0]
