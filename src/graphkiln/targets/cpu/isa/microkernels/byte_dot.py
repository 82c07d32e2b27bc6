"""Four byte products for each lane, in one instruction: x86's `vpdpbusd`, or Arm's `sdot`."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import Array, DType
from graphkiln.ops.quantisation import BYTES
from graphkiln.targets.cpu.emit import Val
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.isa.microkernel import Microkernel, Operands, offers
from graphkiln.targets.cpu.isa.microkernels.int16_pairs import in_words


@dataclass(frozen=True, kw_only=True)
class ByteDot(Microkernel):
    """A word is four bytes: signed on the right, and of `left_dtype` on the left."""

    left_dtype: DType = DType.UINT8
    elements, cost = 4, 1 / 4

    def joined_array(self, matrix: Array) -> Array:
        return in_words(matrix, self.elements)

    def add(self, total: Val, left: Val, right: Val) -> Val:
        return add_fours(total, left, right)


def add_fours(total: Val, left: Val, right: Val) -> Val:
    name, operands = f"x86.avx512.vpdpbusd.{32 * total.lanes}", (left, right)
    if total.f.machine.architecture == "aarch64":
        name = "aarch64.neon.sdot.v4i32.v16i8"
        operands = left.bits_as(DType.INT8), right.bits_as(DType.INT8)
    return total.f.call(f"llvm.{name}", total, *operands, returns=DType.INT32, lanes=total.lanes)


def byte_weights(operands: Operands) -> Array | None:
    """The right operand, if bytes meet constant int8."""
    return operands.right.array() if operands.left in BYTES and operands.right.dtype is DType.INT8 else None


@offers
def _offer(machine: Machine, operands: Operands) -> Microkernel | None:
    if not machine.dot_bytes or byte_weights(operands) is None:
        return None
    return ByteDot.on(machine, DType.INT32, operands.columns, left_dtype=machine.dot_bytes)
