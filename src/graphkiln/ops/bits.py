"""Vectors of zeros and ones that are stored eight to a byte."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import DType, TensorType, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite

BitOrder: TypeAlias = Literal["big", "little"]  # whether a byte's highest bit comes first, or its lowest


def bit_positions(order: BitOrder) -> range:
    return range(8)[:: -1 if order == "big" else 1]


@dataclass(frozen=True)
class UnpackBits(Composite):
    """Makes the last axis eight times longer. It stays whole so that a product can read the bytes instead."""

    order: BitOrder

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype is not DType.INT8 or not x.rank:
            raise ModelError(f"expected rows of int8, not {x}")
        return TensorType(DType.UINT8, (*x.shape[:-1], 8 * x.shape[-1]))

    def decompose(self, g: Builder, x: Value) -> Value:
        bits = g.apply("shr", g.cast(x, DType.UINT8)[..., None], np.array(bit_positions(self.order))) & 1
        return g.reshape(bits, self.infer(x.tensor).shape)
