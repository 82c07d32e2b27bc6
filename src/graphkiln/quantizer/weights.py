"""Rounds a weight to the type that a mode stores it in."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, DType
from graphkiln.quantizer.layers import Weight

# The modes, each with the first opset that can express it.
OPSETS = {
    "int8": 13,
    "int8-dynamic": 13,
    "int8-weights": 13,
    "int4-weights": 21,
    "float8": 21,
    "float16": 9,
    "bfloat16": 13,
}

BLOCK = 32
LEAST_SCALE = float(np.finfo(np.float32).tiny)
FLOAT8, LARGEST_FLOAT8 = DType.FLOAT8_E4M3FN, 448


class Rounded(NamedTuple):
    """What a Cast takes, if there is no scale, or else a DequantizeLinear."""

    stored: Array
    scale: Array | None = None
    axis: int = 0
    block: int = 0

    def restored(self) -> Array:
        values = self.stored.astype(np.float32)
        if self.scale is None:
            return values
        if self.block:
            return values * _by_element(self.scale, self.axis, values.shape[self.axis])
        return values * self.scale.reshape(-1, *(1,) * (values.ndim - self.axis - 1))


def rounded(weight: Weight, mode: str) -> Rounded:
    array = weight.array
    if not np.isfinite(array).all():
        raise ModelError(f"weight {weight.name!r} holds NaN or infinity, so it cannot be quantised")
    if mode == "float16":
        largest = np.finfo(np.float16).max
        return Rounded(array.clip(-largest, largest).astype(np.float16))
    if mode == "bfloat16":
        return Rounded(array.astype(DType.BFLOAT16.numpy))
    if mode == "int4-weights" and array.ndim == 2 and not weight.is_outermost:
        return _int4_blocks(array, 1 - weight.axis)
    others = tuple(axis for axis in range(array.ndim) if axis != weight.axis)
    largest = np.abs(array).max(others, keepdims=True)
    if mode == "float8" and weight.layers:  # a table is never multiplied, and int8 holds it more closely
        scale = _nonzero(largest / LARGEST_FLOAT8)
        return Rounded(to_float8(array / scale), scale.ravel(), weight.axis)
    if mode in ("int8", "int8-dynamic") and weight.layers:
        largest = np.maximum(largest, _pair_sums(array, 1 - weight.axis).max(others, keepdims=True))
    scale = _nonzero(largest / 127)
    return Rounded(np.rint(array / scale).clip(-127, 127).astype(np.int8), scale.ravel(), weight.axis)


def to_float8(array: Array) -> Array:
    return array.clip(-LARGEST_FLOAT8, LARGEST_FLOAT8).astype(FLOAT8.numpy)


def _pair_sums(array: Array, depth_axis: int) -> Array:
    """AVX2 adds the products of neighbours in 16 bits, which is exact if these sums fit a byte."""
    return np.abs(np.add.reduceat(array, np.arange(0, array.shape[depth_axis], 2), depth_axis))


def _int4_blocks(matrix: Array, axis: int) -> Rounded:
    """A block's largest magnitude becomes -8, whatever its sign, so that all 16 codes are of use."""
    starts = np.arange(0, matrix.shape[axis], BLOCK)
    low, high = np.minimum.reduceat(matrix, starts, axis), np.maximum.reduceat(matrix, starts, axis)
    scale = _nonzero(np.where(high > -low, high, low) / -8)
    codes = np.rint(matrix / _by_element(scale, axis, matrix.shape[axis])).clip(-8, 7)
    return Rounded(codes.astype(np.int8).astype(DType.INT4.numpy), scale, axis, BLOCK)


def _by_element(scale: Array, axis: int, length: int) -> Array:
    return scale.take(np.arange(length) // BLOCK, axis)


def _nonzero(scale: Array) -> Array:
    return np.where(np.abs(scale) < LEAST_SCALE, np.float32(1), scale)
