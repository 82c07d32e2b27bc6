"""Four byte products for each lane, through x86's `pmaddubsw`, which adds two of them in an int16.

That sum saturates, so this takes only weights that cannot make it do so.
"""

from __future__ import annotations

import numpy as np

from graphkiln.ir import Array, DType
from graphkiln.targets.cpu.emit import Val
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.isa.microkernel import Microkernel, Operands, offers
from graphkiln.targets.cpu.isa.microkernels.byte_dot import ByteDot, byte_weights
from graphkiln.targets.cpu.isa.microkernels.int16_pairs import add_pairs

_PMADDUBSW = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}  # by lanes


class SaturatingByteDot(ByteDot):
    cost, may_saturate = 3 / 4, True

    def add(self, total: Val, left: Val, right: Val) -> Val:
        return widened_sum(total, byte_pairs(left, right))


def byte_pairs(unsigned: Val, signed: Val) -> Val:
    """From words of four bytes: an int16 for each two neighbouring products."""
    operands, lanes = (unsigned.bits_as(DType.INT8), signed.bits_as(DType.INT8)), signed.lanes
    return signed.f.call(f"llvm.x86.{_PMADDUBSW[lanes]}", *operands, returns=DType.INT16, lanes=2 * lanes)


def widened_sum(total: Val, pairs: Val) -> Val:
    """Add both int16 of each lane."""
    f = total.f
    return add_pairs(total, pairs, f.reloaded(f.number(1, DType.INT16).spread(pairs.lanes)))


def _could_saturate(weights: Array) -> bool:
    """Whether two unsigned bytes times some two neighbours in depth add up to more than an int16 holds."""
    sums = weights[..., :-1:2, :].astype(np.int16) + weights[..., 1::2, :]
    return int(np.abs(sums).max(initial=0)) * 255 > np.iinfo(np.int16).max


@offers
def _offer(machine: Machine, operands: Operands) -> Microkernel | None:
    weights = byte_weights(operands) if "avx2" in machine.features and not machine.dot_bytes else None
    if weights is None or _could_saturate(weights):
        return None
    return SaturatingByteDot.on(machine, DType.INT32, operands.columns)
