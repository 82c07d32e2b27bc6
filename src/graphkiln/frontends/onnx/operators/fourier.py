"""Fourier transforms in n log n steps.

A known length is split into factors, each small enough to be a matrix product. An open length that turns out
to be a power of 2 takes a radix-2 transform. Any other, and a large prime, becomes a convolution (Bluestein's
algorithm), done by transforms whose length is a power of 2.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import one_size, settled
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder, If
from graphkiln.ops.fourier import Radix2Transform, bits_below
from graphkiln.ops.lowerings.operands import is_given, pad_axis, require_rank, transposed
from graphkiln.ops.shape_rules import normal_axis

_LARGEST_MATRIX = 64


class Complex(NamedTuple):
    real: Value
    imaginary: Value

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imaginary))

    def times(self, other: Complex, product: Callable[[Value, Value], Value] = Value.__mul__) -> Complex:
        (a, b), (c, d) = self, other
        return Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)


def _roots(g: Builder, powers: Value, order: Dim | Value, dtype: DType) -> Complex:
    """`exp(-2 pi i * powers / order)` for powers below the order, and exactly 0 where a part should be."""
    whole = g.operand(order, DType.INT64)
    angles = g.cast(powers, DType.FLOAT64) * -math.tau / g.cast(whole, DType.FLOAT64)
    on_real_axis = g.apply("eq", powers, 0) | g.apply("eq", powers * 2, whole)
    on_imaginary_axis = g.apply("eq", powers * 4, whole) | g.apply("eq", powers * 4, whole * 3)
    real = g.where(on_imaginary_axis, 0, g.apply("cos", angles))
    return Complex(g.cast(real, dtype), g.cast(g.where(on_real_axis, 0, g.apply("sin", angles)), dtype))


def _transform(g: Builder, z: Complex) -> Complex:
    """Of each row of a matrix."""
    (rows, n), dtype = z.real.shape, z.real.dtype
    if not isinstance(n, int):
        return _of_open_length(g, z)
    if n <= _LARGEST_MATRIX:
        return z.times(_roots(g, g.iota(n)[:, None] * g.iota(n) % n, n, dtype), g.matmul)
    p = max(factor for factor in range(1, min(math.isqrt(n), _LARGEST_MATRIX) + 1) if n % factor == 0)
    if p == 1:
        return _by_convolution(g, z)
    q = n // p

    def columns_transformed(z: Complex, height: int, width: int) -> Complex:
        z = z.map(lambda x: transposed(g, g.reshape(x, (rows, height, width))))
        z = z.map(lambda x: g.reshape(x, (rows * width, height)))
        return _transform(g, z).map(lambda x: g.reshape(x, (rows, width, height)))

    z = columns_transformed(z, p, q).times(_roots(g, g.iota(q)[:, None] * g.iota(p), n, dtype))
    return columns_transformed(z, q, p).map(lambda x: g.reshape(transposed(g, x), (rows, n)))


def _of_open_length(g: Builder, z: Complex) -> Complex:
    n, branches = z.real.shape[1], []
    for method in (_by_halving, _by_convolution):
        with g.subgraph() as scope:
            branches.append((scope, list(method(g, z))))
    captures = list(dict.fromkeys(x for scope, outputs in branches for x in scope.captures(outputs)))
    choice = If((z.real.type,) * 2, (), *(scope.close(outputs, captures) for scope, outputs in branches))
    is_power_of_two = g.apply("eq", g.apply("shl", 1, bits_below(g, n)), n)
    return Complex(*g.emit_all(choice, is_power_of_two, *captures))


def _by_halving(g: Builder, z: Complex) -> Complex:
    """For a length that is a power of 2."""
    n = z.real.shape[1]
    roots = _roots(g, g.iota(n // 2), n, z.real.dtype)
    result = g.emit(Radix2Transform(), g.stack(z, 1), g.stack(roots, 0))
    return Complex(result[:, 0], result[:, 1])


def _by_convolution(g: Builder, z: Complex) -> Complex:
    """In float64, since the detour loses digits."""
    n, dtype = z.real.shape[1], z.real.dtype
    m = settled(g, one_size(g, g.apply("shl", 1, bits_below(g, 2 * n - 1))))

    def transform(z: Complex) -> Complex:
        return _transform(g, z) if isinstance(m, int) else _by_halving(g, z)

    def chirp(at: Value) -> Complex:
        return _roots(g, (at * at % (2 * n))[None], 2 * n, DType.FLOAT64)

    z = z.map(lambda x: g.cast(x, DType.FLOAT64)).times(chirp(g.iota(n)))
    z = z.map(lambda x: g.with_shape(_resized(g, x, m), (x.shape[0], m)))
    kernel = chirp(g.apply("min", g.iota(m), m - g.iota(m))).conjugate()
    convolved = transform(transform(z).times(transform(kernel)).conjugate()).conjugate()
    z = convolved.map(lambda x: g.narrow(x, 1, 0, n) / m).times(chirp(g.iota(n)))
    return z.map(lambda x: g.cast(x, dtype))


def _resized(g: Builder, x: Value, length: Dim) -> Value:
    return pad_axis(g, x, 1, 0, length - x.shape[1])


def _fourier(g: Builder, x: Value, length: Dim, inverse: int, onesided: int) -> Value:
    """Along the last axis but one. The last holds a real part, and perhaps an imaginary one."""
    *leading, given, parts = x.shape
    g.require(1, "<=", length, "the length of the transform is {}, but must be positive", length)
    if (parts := g.assume(parts)) not in (1, 2):
        raise ModelError(f"the last axis must have size 1 or 2, not {parts}")
    rows = g.reshape(g.widen(x), (dims.product(leading), given, parts))
    z = Complex(rows[..., 0], rows[..., 1] if parts == 2 else g.full(rows.shape[:2], 0, rows.dtype))
    half = length // 2 + 1
    if inverse and onesided:
        at = g.iota(length)
        z = z.map(lambda x: g.gather(_resized(g, x, half), 1, g.apply("min", at, length - at)))
        z = Complex(z.real, g.where(at < half, z.imaginary, -z.imaginary))
    z = z.map(lambda x: _resized(g, x, length))
    z = _transform(g, z.conjugate()).conjugate().map(lambda x: x / length) if inverse else _transform(g, z)
    y = g.stack(z[:1] if inverse and onesided else z, 2)
    if onesided and not inverse:
        y = g.narrow(y, 1, 0, half)
    return g.reshape(y, (*leading, *y.shape[1:]))


@importer("DFT")
def dft(
    g: Builder,
    x: Value,
    dft_length: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    axis = normal_axis(axis, x.rank)
    if axis == x.rank - 1:
        raise ModelError("axis cannot be the last one, which holds real and imaginary parts")
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    if is_given(dft_length):
        length = settled(g, one_size(g, dft_length))
    y = _fourier(g, g.move_axis(x, axis, -2), length, inverse, onesided)
    return g.cast(g.move_axis(y, -2, axis), x.dtype)


@importer("DFT", since=20)
def dft_along_input(
    g: Builder,
    x: Value,
    dft_length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    along = g.assume(one_size(g, axis)) if is_given(axis) else -2
    return dft(g, x, dft_length, axis=along, inverse=inverse, onesided=onesided)


@importer("STFT")
def short_time_dft(
    g: Builder,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = signal[..., None] if signal.rank == 2 else signal  # as PyTorch exports it
    length = samples = require_rank(signal, 3, "the signal")[1]
    if is_given(frame_length):
        length = settled(g, one_size(g, frame_length))
    if is_given(window):
        (width,) = require_rank(window, 1, "the window")
        stated = length if is_given(frame_length) else width
        length = g.same_size(stated, width, "frame_length and the window's")
    step = one_size(g, frame_step)
    g.require(1, "<=", step, "frame_step is {}, but must be positive", step)
    g.require(length, "<=", samples, "a frame of {} is longer than the signal, of {}", length, samples)
    starts = g.iota(settled(g, (samples - length) // step + 1)) * step
    frames = g.widen(g.gather(signal, 1, starts[:, None] + g.iota(length)))
    if is_given(window):
        frames = frames * g.widen(g.with_shape(window, [length]))[:, None]
    return g.cast(_fourier(g, frames, length, 0, onesided), signal.dtype)
