"""Floats times integer weights. A tile is dequantised in registers, so the weights stay narrow in memory."""

from __future__ import annotations

import numpy as np

from graphkiln.ir import Array, DType, Node, Shape, Value
from graphkiln.ops.quantisation import DequantizingMatMul, shifts
from graphkiln.schedule.expressions import Load
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.targets.gpu.kernels.product import Product
from graphkiln.targets.gpu.policy import lowers


@lowers(DequantizingMatMul)
def _lower_dequantizing_matmul(s: Scheduler, node: Node) -> Formula | list[Formula]:
    """The sum runs along three axes: groups of blocks, the blocks of a group, and the rows of a block."""
    (a, codes, scale, zero), block = node.inputs, node.op.block
    depth, columns = codes.shape
    if codes.data is None or not isinstance(depth, int) or not depth or depth % block:
        return s.expand(node)
    group = 2 if codes.dtype.bits == 4 and codes.dtype.is_integer and depth // block % 2 == 0 else 1
    space = (depth // block // group, group, block, columns)

    def per_block(parameter: Value) -> Formula:
        outer = (1, 1) if parameter.shape[0] == 1 else space[:2]
        return s.repeatable(parameter).viewed((*outer, 1, parameter.shape[1])).cast(DType.FLOAT32)

    steps = (_two_to_a_byte(codes.data, space) if group == 2 else s[codes].viewed(space)).cast(DType.FLOAT32)
    weights = apply("mul", apply("sub", steps, per_block(zero)) if shifts(zero) else steps, per_block(scale))
    if a.dtype.wide is DType.FLOAT32:
        weights = weights.cast(a.dtype)
    shape = (*node.output.shape, *space[:3])
    left = s.store(a).viewed((*a.shape[:-1], 1, *space[:3]))
    right = weights.transposed((3, 0, 1, 2)).viewed((*[1] * (a.rank - 1), columns, *space[:3]))
    result = s.allocate(DType.FLOAT32, node.output.shape)
    s.launch(Product(DType.FLOAT32), [left.broadcast(shape), right.broadcast(shape)], result)
    return result


def _two_to_a_byte(codes: Array, space: Shape) -> Formula:
    """A byte holds the same place of two neighbouring blocks, so that one shift unpacks a whole tile."""
    low, high = np.moveaxis(np.ascontiguousarray(codes).view(np.uint8).reshape(space), 1, 0)  # type: ignore[arg-type]
    packed = Formula.constant((low & 15 | high << 4)[:, None]).broadcast(space)
    shift = Formula(space, Load(None, 0, (0, 4, 0, 0))).cast(DType.UINT8)
    return apply("shr", packed, shift).cast(DType.of(codes.dtype))
