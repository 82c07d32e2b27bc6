"""Integers of less than a byte, packed into bytes."""

from __future__ import annotations

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, DType, Value
from graphkiln.ops.builder import Builder

_UNPACKED = {2: DType.UINT2, 4: DType.UINT4}


def unpacked(g: Builder, x: Value, bits: int, length: Dim) -> Value:
    """The first `length` integers that the bytes of the last axis hold, low bits first."""
    if x.dtype is not DType.UINT8:
        raise ModelError(f"packed integers must be uint8, not {x.dtype}")
    places, mask = np.arange(0, 8, bits, dtype=np.uint8), 2**bits - 1
    shape, dtype = (*x.shape[:-1], x.shape[-1] * len(places)), _UNPACKED.get(bits, DType.UINT8)
    g.require(length, "<=", shape[-1], "expected {} packed integers, but there are {}", length, shape[-1])
    if x.data is None:
        codes = g.cast(g.apply("shr", x[..., None], g.constant(places)) & mask, dtype)
    else:  # folding would refuse to grow a weight
        codes = g.constant(np.stack([x.data >> place & mask for place in places], -1).view(dtype.numpy))
    return g.narrow(g.reshape(codes, shape), -1, 0, length)
