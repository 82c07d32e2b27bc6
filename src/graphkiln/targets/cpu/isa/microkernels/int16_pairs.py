"""Two int16 products for each lane. Every CPU has this, and it suits any small integers.

No integer microkernel is given operands that saturate it, so sums are exact, and wrap as int32 does.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from graphkiln.ir import Array, DType
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.targets.cpu.emit import Int, Pointer, Val
from graphkiln.targets.cpu.emit.conversions import nearest_int32
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.isa.microkernel import Microkernel, Operands, offers

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}  # by lanes


class Int16Pairs(Microkernel):
    """A word is two int16. A panel of 16-bit elements holds pairs of int8."""

    elements, left_dtype = 2, DType.INT16

    def joined(self, matrix: Formula) -> Formula:
        *batch, depth, columns = matrix.shape
        shape, steps = (*batch, depth // 2, columns), (*(1,) * len(batch), 2, 1)
        even, odd = (matrix.sliced((*(0,) * len(batch), first, 0), steps, shape) for first in (0, 1))
        low = apply("and", even, Formula.filled(shape, 0xFFFF, DType.INT32))
        return apply("or", low, apply("mul", odd, Formula.filled(shape, 0x10000, DType.INT32)))

    def joined_array(self, matrix: Array) -> Array:
        return in_words(matrix if matrix.dtype == np.int8 else matrix.astype(np.int16), self.elements)

    def terms(self, panel: Pointer) -> Iterator[tuple[Int, list[Val]]]:
        half = DType.INT8 if self.panel_dtype is DType.INT16 else DType.INT16
        yield 0, [raw.bits_as(half).to(DType.INT16) for raw in self.load(panel, 0)]

    def add(self, total: Val, left: Val, right: Val) -> Val:
        return add_pairs(total, left.bits_as(DType.INT16), right)


def add_pairs(total: Val, left: Val, right: Val) -> Val:
    """Add two neighbouring products of int16 to each lane. `left` repeats one pair, unless this is x86."""
    f = total.f
    if f.machine.architecture == "x86_64" and f.machine.dot_bytes:
        name = f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}"
        operands = left.bits_as(DType.INT32), right.bits_as(DType.INT32)
        return f.call(name, total, *operands, returns=DType.INT32, lanes=total.lanes)
    if f.machine.architecture == "x86_64":
        name = f"llvm.x86.{_PMADDWD[total.lanes]}"
        return added_in_turn(total, f.call(name, left, right, returns=DType.INT32, lanes=total.lanes))
    for half in (0, 1):
        column = right.shuffle(range(half, right.lanes, 2))
        total += left.shuffle([half] * total.lanes).to(DType.INT32) * column.to(DType.INT32)
    return total


def added_in_turn(total: Val, term: Val) -> Val:
    """For x86. LLVM would regroup a chain of integer additions, and run out of registers for the terms."""
    text = f'call {total.type} asm sideeffect "", "=v,0"({(total + term).typed})'
    return total.f.value(text, total.dtype, total.lanes)


def rounded_pair(first: Val, second: Val) -> Val:
    """Two floats that fit int16, as one word."""
    return nearest_int32(first) & 0xFFFF | nearest_int32(second) << 16


def pair_cost(machine: Machine) -> float:
    """The time of an int16 product, as a share of a float32 one's."""
    if machine.architecture != "x86_64":
        return 1
    # Without VNNI the addition is an instruction of its own. Only short vectors have a third pipe for it.
    return 1 / 2 if machine.dot_bytes else 1 if machine.vector_bytes == 64 else 2 / 3


def in_words(matrix: Array, count: int) -> Array:
    """`[..., depth, columns]`, with each `count` neighbours in depth joined into one wider integer."""
    *batch, _, columns = matrix.shape
    steps = np.ascontiguousarray(matrix.reshape(*batch, -1, count, columns).swapaxes(-1, -2))
    return steps.view(f"i{count * steps.itemsize}")[..., 0]


@offers
def _offer(machine: Machine, operands: Operands) -> Microkernel | None:
    is_small = operands.left.is_integer and operands.left.bits <= 16
    return Int16Pairs.on(machine, DType.INT32, operands.columns) if is_small else None
