"""Arm's `smmla`: two rows of 8 bytes times two columns, which is twice the work of its `sdot`.

Its register of sums is a 2x2 matrix. So a pair of rows keeps its sums crossed while it multiplies:

    row 0: | 0 1 2 3 |        first register:  | 0 1 a b |
    row 1: | a b c d |        second register: | 2 3 c d |
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphkiln.ir import Array, DType
from graphkiln.targets.cpu.emit import Lanes, Pointer, Val
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.isa.microkernel import FetchAhead, Microkernel, Operands, Sums, in_panels, offers
from graphkiln.targets.cpu.isa.microkernels.byte_dot import ByteDot, byte_weights
from graphkiln.targets.cpu.isa.microkernels.int16_pairs import in_words


class ByteMatrix(ByteDot):
    """A step of the panel is 8 bytes for each column in turn."""

    elements, words, panel_rows, cost = 8, 2, 2, 1 / 8

    def packed(self, matrix: Array) -> Array:
        panels = in_panels(in_words(matrix, self.elements), self.width).copy()
        return panels.view(np.int32).reshape(*panels.shape[:-2], -1, self.width)

    def rearrange(self, sums: Sums) -> None:
        for upper, lower in zip(sums[::2], sums[1::2], strict=False):
            for a, b in zip(upper, lower, strict=True):
                a.value, b.value = (
                    a.value.shuffle([0, 1, 4, 5], b.value),
                    a.value.shuffle([2, 3, 6, 7], b.value),
                )

    def step(self, rows: Sequence[Pointer], panel: Pointer, sums: Sums, fetch_ahead: FetchAhead) -> None:
        fetch_ahead(self.panel_rows)
        words = [row.load(Lanes(2)) for row in rows]
        lefts = [a.shuffle(range(4), b) for a, b in zip(words[::2], [*words[1::2], words[-1]], strict=False)]
        for vector in range(self.vectors):
            halves = [(panel + (2 * vector + n) * self.lanes).load(Lanes(self.lanes)) for n in range(2)]
            for pair, left in enumerate(lefts):
                totals = [row[vector] for row in sums[2 * pair : 2 * pair + 2]]
                if len(totals) == 2:
                    for total, half in zip(totals, halves, strict=True):
                        total.value = _multiply(total.value, left, half)
                else:  # an odd row is paired with itself
                    low, high = (_multiply(left ^ left, left, half) for half in halves)
                    totals[0].value += low.shuffle([0, 1, 4, 5], high)


def _multiply(total: Val, left: Val, right: Val) -> Val:
    operands = left.bits_as(DType.INT8), right.bits_as(DType.INT8)
    return total.f.call("llvm.aarch64.neon.smmla.v4i32.v16i8", total, *operands, returns=DType.INT32, lanes=4)


@offers
def _offer(machine: Machine, operands: Operands) -> Microkernel | None:
    """With one row, half of its work would be wasted."""
    weights = byte_weights(operands) if "i8mm" in machine.features and operands.rows != 1 else None
    if weights is None or weights.shape[-2] % ByteMatrix.elements:
        return None
    return ByteMatrix.on(machine, DType.INT32, operands.columns, left_dtype=DType.INT8)
