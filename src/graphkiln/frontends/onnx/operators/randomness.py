"""Random tensors. Each element is a hash of a key and its position, so threads cannot change the result.

With a `seed`, every run draws the same numbers, though each trip of a loop draws its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphkiln.frontends.onnx.operators.loops import repeat
from graphkiln.frontends.onnx.operators.ordering import is_extreme
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder, Cumulative, Entropy
from graphkiln.ops.control import COUNT
from graphkiln.ops.fourier import bits_below
from graphkiln.ops.lowerings.operands import require_rank

_GOLDEN_STEP = np.array(0x9E3779B97F4A7C15, np.uint64)
_MIXERS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)  # those of SplitMix64


def _hashed(g: Builder, key: Value, counter: Value) -> Value:
    bits = key + g.cast(counter + 1, DType.UINT64) * _GOLDEN_STEP
    for shift, multiplier in _MIXERS:
        bits = (bits ^ g.apply("shr", bits, shift)) * np.array(multiplier, np.uint64)
    return bits ^ g.apply("shr", bits, 31)


def _key(g: Builder, seed: float | None) -> Value:
    if seed is None:
        return g.emit(Entropy())
    key = _hashed(g, g.constant(np.float64(seed).view(np.uint64)), g.constant(0))
    for scope in g.scopes[1:]:
        if scope.inputs and scope.inputs[0].type == COUNT:  # a loop's trip
            key = _hashed(g, key, scope.inputs[0])
    return key


def uniform(g: Builder, shape: Sequence[Dim], seed: float | None, dtype: DType = DType.FLOAT32) -> Value:
    """In [0, 1), as `dtype.wide`."""
    digits = 53 if dtype is DType.FLOAT64 else 24
    bits = g.apply("shr", _hashed(g, _key(g, seed), g.iota(dims.product(shape))), 64 - digits)
    whole = g.cast(bits, DType.INT64 if digits > 31 else DType.INT32)
    return g.reshape(g.cast(whole, DType.FLOAT64 if digits > 31 else DType.FLOAT32) * 2.0**-digits, shape)


@importer("RandomUniformLike")
def uniform_like(
    g: Builder,
    x: Value,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    result = element_type(dtype) if dtype else x.dtype
    return g.cast(uniform(g, x.shape, seed, result) * (high - low) + low, result)


@importer("RandomNormalLike")
def normal_like(
    g: Builder,
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    """By the Box-Muller transform."""
    result = element_type(dtype) if dtype else x.dtype
    draws = uniform(g, (2, *x.shape), seed, result)
    normal = g.apply("sqrt", g.apply("log", 1 - draws[0]) * -2) * g.apply("cos", draws[1] * math.tau)
    return g.cast(normal * scale + mean, result)


def _blank(g: Builder, shape: Sequence[int], dtype: int) -> Value:
    return g.full([g.as_size(size) for size in shape], 0, element_type(dtype))


@importer("RandomUniform")
def random_uniform(
    g: Builder,
    *,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return uniform_like(g, _blank(g, shape, dtype), low=low, high=high, seed=seed)


@importer("RandomNormal")
def random_normal(
    g: Builder,
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return normal_like(g, _blank(g, shape, dtype), mean=mean, scale=scale, seed=seed)


@importer("Bernoulli")
def bernoulli(g: Builder, x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    return g.cast(uniform(g, x.shape, seed, x.dtype) < g.widen(x), element_type(dtype) if dtype else x.dtype)


@importer("Multinomial")
def multinomial(
    g: Builder, logits: Value, *, dtype: Literal[6, 7] = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    """Each class has a stretch of the running sum of the weights, and a draw is a point in that sum."""
    batch, classes = require_rank(logits, 2)
    g.require(1, "<=", classes, "there are no classes to draw from")
    logits = g.widen(logits)
    largest = g.reduce("max", logits, [1])
    weights = g.where(is_extreme(g, logits, largest), 1, g.apply("exp", logits - largest))  # even if infinite
    ends = g.emit(Cumulative("add", 1), g.cast(weights, DType.FLOAT64))
    shape = batch, g.as_size(sample_size, "sample_size")
    points = uniform(g, shape, seed, DType.FLOAT64) * g.narrow(ends, 1, classes - 1, 1)
    return g.cast(_first_above(g, ends, points), element_type(dtype))


def _first_above(g: Builder, ends: Value, points: Value) -> Value:
    """A binary search of each rising row, which finds a position's bits from the highest down."""
    last, bits = ends.shape[1] - 1, bits_below(g, ends.shape[1])

    def step(done: Value, found: Value) -> list[Value]:
        further = g.apply("min", found + g.apply("shl", 1, bits - 1 - done), last)
        is_passed = g.take_along(ends, 1, g.apply("max", further - 1, 0)) <= points
        return [g.constant(True), g.where(is_passed, further, found)]

    return repeat(g, bits, step, [g.full(points.shape, 0, DType.INT64)])[0]
