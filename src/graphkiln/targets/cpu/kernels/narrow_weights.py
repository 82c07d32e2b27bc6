"""Floats times integer weights that are scaled by block, and stay narrow until they are in registers."""

from __future__ import annotations

import numpy as np

from graphkiln.ir import Array, DType, Node
from graphkiln.ops.quantisation import DequantizingMatMul
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.targets.cpu.kernels.block_dot import BlockDot
from graphkiln.targets.cpu.kernels.matmul import multiplied
from graphkiln.targets.cpu.kernels.packing import Panels, lengthened, packed_array, panel_vectors
from graphkiln.targets.cpu.policy import lowers

_MAX_STEP = 128  # a longer block is cut into several that repeat its scale


@lowers(DequantizingMatMul)
def _lower_dequantizing_matmul(s: Scheduler, node: Node) -> Formula:
    (a, b, scale, zero), block = node.inputs, node.op.block
    weights, scales, zeros = b.data, scale.data, zero.data
    assert weights is not None and scales is not None and zeros is not None
    divisors = (n for n in range(_MAX_STEP, 0, -1) if block % n == 0)
    step = min(block, _MAX_STEP) if block == len(weights) else next(divisors)
    zeros = zeros.astype(np.float32) - b.dtype.extremes[0]
    first_zero = zeros.flat[0]
    common_zero = int(first_zero) if first_zero in range(256) and (zeros == first_zero).all() else None
    dot = BlockDot(step, 4 if b.dtype.bits <= 4 else 8, common_zero)
    vectors = panel_vectors(s.target.machine, DType.FLOAT32, b.shape[1])
    if (key := (dot, b, scale, zero)) not in s.memo:
        shape, owners = (
            (-(-len(weights) // block), weights.shape[1]),
            np.arange(0, len(weights), step) // block,
        )
        scales, zeros = (np.broadcast_to(x.astype(np.float32), shape)[owners] for x in (scales, zeros))
        parameters = np.stack([scales, zeros] if common_zero is None else [scales], 1)
        width = vectors * s.target.machine.lanes()
        blocks = np.concatenate([parameters.view(np.uint32), _codes(weights, dot)], 1)
        s.memo[key] = Formula.constant(
            np.ascontiguousarray(packed_array(blocks.reshape(-1, weights.shape[1]), width))
        )
    left = s.contiguous(a, -1, DType.FLOAT32) if len(weights) % step == 0 else s[a].cast(DType.FLOAT32)
    panels = s.memo[key].viewed((1,) * (a.rank - 2) + s.memo[key].shape)
    return multiplied(s, lengthened(s, left, -1, step), Panels(panels, vectors), node.output.shape, dot)


def _codes(weights: Array, dot: BlockDot) -> Array:
    """`[blocks, words of a block, columns]`, counted from the lowest value of the weights' type."""
    codes = weights.astype(np.uint8 if weights.dtype == np.uint8 else np.int8).view(np.uint8)
    codes += np.uint8(-DType.of(weights.dtype).extremes[0])
    blocks = np.pad(codes, [(0, -len(codes) % dot.block), (0, 0)]).reshape(-1, dot.block, codes.shape[1])
    words = np.zeros((len(blocks), -(-dot.block // dot.codes_in_word), codes.shape[1]), np.uint32)
    for place in range(dot.codes_in_word):
        part = blocks[:, place :: dot.codes_in_word]
        words[:, : part.shape[1]] |= part.astype(np.uint32) << place * dot.bits
    return words
