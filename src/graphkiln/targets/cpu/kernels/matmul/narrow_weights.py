"""Floats times integer weights that are scaled by block, and stay narrow until they are in registers.

The weights are packed once, as `ScaledCodes` describes, and these all read that layout:

    one row       becomes integer digits, if the weights are not in cache
    a few rows    turn each code into a float in registers
    many rows     share a slab that is widened to float32, or to int16 if that is allowed
    any rows      meet the codes on a byte instruction, if the model lets them be rounded to bytes
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from graphkiln.ir import Array, DType, Node, dims
from graphkiln.ops.quantisation import DequantizingMatMul, shifts
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.isa.microkernels.codes_to_int16 import CodesToInt16
from graphkiln.targets.cpu.isa.microkernels.row_in_digits import for_one_row, for_rows_of_bytes
from graphkiln.targets.cpu.isa.microkernels.scaled_codes import ScaledCodes
from graphkiln.targets.cpu.isa.microkernels.scaled_int16 import is_worthwhile
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.matmul.lowering import multiplied
from graphkiln.targets.cpu.kernels.matmul.packing import Panels, lengthened, pack
from graphkiln.targets.cpu.kernels.matmul.plan import MOST_NARROW_ROWS
from graphkiln.targets.cpu.kernels.matmul.row_conversion import converted_rows

_FLOAT = DType.FLOAT32
_MAX_STEP = 128  # a longer block is cut into several that repeat its scale
_MIN_STEP = 32  # of a block that is a whole column, which can be padded instead


@lowers(DequantizingMatMul)
def _lower_dequantizing_matmul(s: Scheduler, node: Node) -> Formula:
    (a, b, scale, zero), block, shape = node.inputs, node.op.block, node.output.shape
    machine, added_axes = s.target.machine, (1,) * (a.rank - 2)
    weights, scales, zeros = b.data, scale.data, zero.data
    assert weights is not None and scales is not None and zeros is not None
    zeros = zeros.astype(np.float32) - b.dtype.extremes[0]
    step, bits = _step(block, len(weights)), 4 if b.dtype.bits <= 4 else 8
    form = ScaledCodes.on(machine, _FLOAT, b.shape[1], block=step, bits=bits, zero=_common_zero(zeros))
    form = replace(form, panel_dtype=DType.UINT32)
    # Weights that stay in cache gain too little to repay converting a row.
    is_large = weights.size * form.bits // 8 > machine.l2_bytes // 4
    may_be_lone = dims.equal(dims.product(shape[:-1]), 1) != 0
    may_round = s.target.is_fast or node.op.operand_bits <= 16
    lone = for_one_row(machine, form, may_round) if is_large and may_be_lone else None

    in_bytes = for_rows_of_bytes(machine, form) if node.op.operand_bits <= 8 else None

    if not in_bytes and may_round and _suits_int16(s, node, form):
        form = CodesToInt16.like(form, len(weights))
    elif not (in_bytes or lone) and b.dtype is DType.INT8 and block == len(weights) and not shifts(zero):
        plain = pack(s, s[b].viewed(added_axes + b.shape), Microkernel.on(machine, _FLOAT, b.shape[1]))
        sums = multiplied(s, s.contiguous(a, -1, _FLOAT), plain, shape)
        return apply("mul", sums, s[scale].viewed(added_axes + scale.shape).cast(_FLOAT))

    if (key := (form, b, scale, zero)) not in s.memo:
        matrix = _with_parameters(weights, scales, zeros, block, form)
        s.memo[key] = Formula.constant(np.ascontiguousarray(form.packed(matrix)))
    left = s.contiguous(a, -1, _FLOAT) if len(weights) % form.block == 0 else s[a].cast(_FLOAT)
    left, panels = lengthened(s, left, -1, form.block), s.memo[key].viewed(added_axes + s.memo[key].shape)
    if in_bytes:
        return multiplied(s, converted_rows(s, left, in_bytes), Panels(panels, in_bytes), shape)
    return multiplied(s, left, Panels(panels, form), shape, lone)


def _suits_int16(s: Scheduler, node: Node, form: ScaledCodes) -> bool:
    """Whether many rows can take the int16 microkernel, and would gain by it."""
    (a, b, scale, _), machine = node.inputs, s.target.machine
    assert b.data is not None and scale.data is not None
    sizes = np.abs(scale.data.astype(np.float32))
    is_tame = bool(((sizes == 0) | ((sizes > 1e-15) & (sizes < 1e12))).all())  # their squares stay in range
    is_many = not dims.known_le(dims.product(a.shape[:-1]), MOST_NARROW_ROWS)
    return is_many and is_tame and form.block % 16 == 0 and is_worthwhile(machine, *b.data.shape)


def _step(block: int, depth: int) -> int:
    if block == depth > _MAX_STEP:
        return next((n for n in range(_MAX_STEP, _MIN_STEP - 1, -16) if depth % n == 0), _MAX_STEP)
    return next(n for n in range(_MAX_STEP, 0, -1) if block % n == 0)


def _common_zero(zeros: Array) -> int | None:
    first = zeros.flat[0]
    return int(first) if first in range(256) and (zeros == first).all() else None


def _with_parameters(weights: Array, scales: Array, zeros: Array, block: int, form: ScaledCodes) -> Array:
    """A matrix of words with the weights' columns, in which each step has its parameters before its codes."""
    depth, columns = weights.shape
    owners = np.arange(0, depth, form.block) // block
    parameters = [
        np.broadcast_to(x.astype(np.float32), (owners[-1] + 1, columns))[owners, None].view(np.uint32)
        for x in (scales, zeros)[: form.parameter_rows]
    ]
    return np.concatenate([*parameters, _codes(weights, form)], 1).reshape(-1, columns)


def _codes(weights: Array, form: ScaledCodes) -> Array:
    """`[blocks, words of a block, columns]`, counted from the lowest value of the weights' type."""
    codes = weights.astype(np.uint8 if weights.dtype == np.uint8 else np.int8).view(np.uint8)
    codes += np.uint8(-DType.of(weights.dtype).extremes[0])
    blocks = np.pad(codes, [(0, -len(codes) % form.block), (0, 0)]).reshape(-1, form.block, codes.shape[1])
    words = np.zeros((len(blocks), -(-form.block // form.codes_in_word), codes.shape[1]), np.uint32)
    for place in range(form.codes_in_word):
        part = blocks[:, place :: form.codes_in_word]
        words[:, : part.shape[1]] |= part.astype(np.uint32) << place * form.bits
    return words
