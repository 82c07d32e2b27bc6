"""Narrow weights for `precision="fast"`: many rows share a slab that has been widened to int16, not float32.

for each block of the int16 microkernel, which is several blocks of codes:
    the column's scale = a bound on its norm, from the codes' scales alone
    each weight = round((code - zero) * scale / the column's scale)
"""

from __future__ import annotations

from dataclasses import dataclass, fields

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit import Function, Pointer, Val
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.isa.microkernels.int16_pairs import rounded_pair
from graphkiln.targets.cpu.isa.microkernels.scaled_codes import ScaledCodes
from graphkiln.targets.cpu.isa.microkernels.scaled_int16 import COLUMN_NORM, ScaledInt16
from graphkiln.targets.cpu.isa.scaled_blocks import F32, TINY_SCALE

_LONGEST_BLOCK = 512  # a row still keeps more bits than these weights have


@dataclass(frozen=True, kw_only=True)
class CodesToInt16(ScaledCodes):
    together: int  # blocks of codes in a block of int16

    @staticmethod
    def like(codes: ScaledCodes, depth: int) -> CodesToInt16:
        blocks = -(-depth // codes.block)
        together = max(n for n in range(1, _LONGEST_BLOCK // codes.block + 1) if blocks % n == 0)
        return CodesToInt16(together=together, **{x.name: getattr(codes, x.name) for x in fields(codes)})

    @property
    def widened(self) -> Microkernel:
        block = self.together * self.block
        return ScaledInt16(
            dtype=F32, panel_dtype=DType.INT32, lanes=self.lanes, vectors=self.vectors, block=block
        )

    def widen(self, f: Function) -> None:
        panel, wide = f.pointer_parameter(DType.UINT32), f.pointer_parameter(F32)
        pitch = self.panel_rows * self.width
        for step in f.range(f.integer_parameter() // self.together):
            blocks = panel + step * (self.together * pitch)
            out = wide + step * (self.widened.panel_rows * self.width)
            column_scales = self._column_scales(blocks)
            for index, scale in enumerate(column_scales):
                (out + index * self.lanes).store(scale)
            inverses = [1 / scale for scale in column_scales]
            for number in f.range(self.together):
                factors = list(map(Val.__mul__, self.floats(blocks + number * pitch, 0), inverses))
                codes = self.centred_codes(blocks + number * pitch)
                rows = out + (number * (self.block // 2) + 1) * self.width
                for word, firsts in codes:
                    _, seconds = next(codes)
                    for index, factor in enumerate(factors):
                        pair = rounded_pair(firsts[index] * factor, seconds[index] * factor)
                        (rows + word // 2 * self.width + index * self.lanes).store(pair.bits_as(F32))

    def _column_scales(self, blocks: Pointer) -> list[Val]:
        f, highest = blocks.f, 2**self.bits - 1
        energies = [f.variable(0, F32, self.lanes) for _ in range(self.vectors)]
        for number in f.range(self.together):
            block = blocks + number * (self.panel_rows * self.width)
            zeros = self.floats(block, 1) if self.zero is None else [f.number(self.zero, F32)] * self.vectors
            for energy, scale, zero in zip(energies, self.floats(block, 0), zeros, strict=True):
                peak = scale * abs(zero).at_least(abs(highest - zero))
                energy.value = peak.fma(peak, energy.value)
        norms = ((energy.value * self.block).intrinsic("sqrt") for energy in energies)
        return [(norm * (1 / COLUMN_NORM)).at_least(TINY_SCALE) for norm in norms]
