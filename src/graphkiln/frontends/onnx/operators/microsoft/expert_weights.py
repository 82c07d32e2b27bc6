"""The ways in which MoE and QMoE store one layer of all their experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.experts import GroupedMatMul
from graphkiln.ops.lowerings.codes import unpacked
from graphkiln.ops.lowerings.operands import is_given, transposed

LayerShape: TypeAlias = tuple[int, int, int]  # experts, columns, depth

_FLOAT4_BLOCKS = {"fp4": 32, "nvfp4": 16}
_BYTE_ZERO = 128
# Twice a float of 4 bits is a whole number, so it is exact as a byte with half the scale.
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12])  # the codes with the sign bit follow
_FLOAT4_AS_BYTES = (np.concatenate([_DOUBLED_FLOAT4, -_DOUBLED_FLOAT4]) + _BYTE_ZERO).astype(np.uint8)


class Layer(NamedTuple):
    op: GroupedMatMul
    stacks: tuple[Value, ...]
    bias: Value | None


def of_floats(g: Builder, weights: Value, bias: Value | None, shape: LayerShape) -> Layer:
    """Older models declare the last two sizes swapped, for the same order of elements."""
    return Layer(GroupedMatMul(), (g.reshape(weights, shape),), _checked_bias(g, bias, shape))


def _checked_bias(g: Builder, bias: Value | None, shape: LayerShape) -> Value | None:
    return g.with_shape(bias, shape[:2], "the sizes of a bias and its weights") if is_given(bias) else None


@dataclass(frozen=True)
class Quantised:
    kind: str
    block: int  # 0 if it is not given
    is_prepacked: bool
    operand_bits: int

    def layer(
        self,
        g: Builder,
        weights: Value,
        bias: Value | None,
        shape: LayerShape,
        bits: int,
        scales: Value | None,
        zeros: Value | None,
        factors: Value | None,
    ) -> Layer:
        experts, columns, depth = shape
        if scales is None:
            raise ModelError("quantised weights need their scales")
        if self.kind == "int" and self.is_prepacked:
            raise ModelError("integer weights that are prepacked for one provider cannot be read")
        block = _FLOAT4_BLOCKS.get(self.kind, depth)
        if self.kind == "int" and scales.rank == 3:
            block = self.block or depth // max(g.assume(scales.shape[2]), 1)
        if block < 1 or depth % block or depth * bits % 8:
            raise ModelError(f"{depth} features do not divide into whole bytes and blocks of {block}")
        scales = g.reshape(scales, (experts, columns, depth // block))
        if self.kind != "int":
            if factors is None:
                raise ModelError(f"{self.kind} weights need their global scales")
            if scales.data is not None:  # folding would refuse to grow them
                scales = g.constant(scales.data, DType.FLOAT32)
            scales = g.cast(scales, DType.FLOAT32) * (g.reshape(factors, (experts, 1, 1)) / 2)
            weights, bits, zeros = self._float4_as_bytes(g, weights, shape), 8, None
        weights = g.reshape(weights, (experts, columns, depth * bits // 8))
        stacks = weights, scales, _zero_points(g, zeros, bits, (experts, columns, depth // block))
        return Layer(GroupedMatMul(bits, block, self.operand_bits), stacks, _checked_bias(g, bias, shape))

    def _float4_as_bytes(self, g: Builder, weights: Value, shape: LayerShape) -> Value:
        """Two that share a byte are neighbours in depth if they are prepacked, and else in their columns."""
        experts, columns, depth = shape
        outer, inner = (columns, depth) if self.is_prepacked else (depth, columns)
        codes = unpacked(g, g.reshape(weights, (experts, outer, inner // 2)), 4, inner)
        matrices = g.gather(g.constant(_FLOAT4_AS_BYTES), 0, g.cast(codes, DType.UINT8))
        return transposed(g, matrices, not self.is_prepacked)


def _zero_points(g: Builder, zeros: Value | None, bits: int, shape: LayerShape) -> Value:
    """They are packed along the blocks of a column or, with rank 2, along the columns."""
    experts, columns, blocks = shape
    if not is_given(zeros):
        return g.constant(np.full((experts, 1, 1), 2 ** (bits - 1), np.uint8))
    codes = unpacked(g, zeros, bits, blocks if zeros.rank == 3 else columns)
    return g.reshape(g.cast(codes, DType.UINT8), shape)
