"""The one operator whose result differs from run to run."""

from __future__ import annotations

import secrets
from dataclasses import dataclass

import numpy as np

from graphkiln.ir import Array, DType, Op, TensorType


@dataclass(frozen=True)
class Entropy(Op):
    """A uint64 that is unlike those given before. It is only ever hashed, so a fine clock would serve."""

    pure = False

    def infer(self) -> TensorType:
        return TensorType(DType.UINT64, ())

    def evaluate(self) -> Array:
        return np.array(secrets.randbits(64), np.uint64)
