"""Floats times weights that are small integers, with a scale for each block of depth."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit import Int, Pointer, Val
from graphkiln.targets.cpu.isa.microkernel import Microkernel

_FLOAT = DType.FLOAT32
_HALF_WORD = 16  # bits: the codes in the low half of a word lie within a float's mantissa


@dataclass(frozen=True, kw_only=True)
class ScaledCodes(Microkernel):
    """Floats times a block of unsigned codes, which become `(code - zero) * scale` in registers.

    Its panel is 32-bit words: a row of scales, a row of zeros unless all blocks have one whole `zero`, and
    the codes, with the first in the low bits.
    """

    block: int
    bits: int
    zero: int | None

    @property
    def words(self) -> int:
        return self.block

    @property
    def codes_in_word(self) -> int:
        return 32 // self.bits

    @property
    def panel_rows(self) -> int:
        return self.parameter_rows + -(-self.block // self.codes_in_word)

    @property
    def parameter_rows(self) -> int:
        return 2 if self.zero is None else 1

    def terms(self, panel: Pointer) -> Iterator[tuple[Int, list[Val]]]:
        scales = self.floats(panel, 0)
        for word, codes in self.centred_codes(panel):
            yield word, list(map(Val.__mul__, codes, scales))

    def centred_codes(self, panel: Pointer) -> Iterator[tuple[Int, list[Val]]]:
        zeros = self.floats(panel, 1) if self.zero is None else None

        def unpack(row: Int, count: int) -> Iterator[tuple[Int, list[Val]]]:
            packed = self.load(panel, row + self.parameter_rows)
            for place in range(count):
                codes = [self._code(vector, place) for vector in packed]
                word = row * self.codes_in_word + place
                yield word, list(map(Val.__sub__, codes, zeros)) if zeros else codes

        whole, rest = divmod(self.block, self.codes_in_word)
        for row in panel.f.range(whole):
            yield from unpack(row, self.codes_in_word)
        yield from unpack(whole, rest) if rest else ()

    def _code(self, word: Val, place: int) -> Val:
        """Less the common zero. It stays in place, in a float whose exponent makes its last bit worth 1."""
        half, shift = divmod(place * self.bits, _HALF_WORD)
        base = np.float32(2 ** (23 - shift))
        field = (word >> half * _HALF_WORD) & ((2**self.bits - 1) << shift)
        return (field | int(base.view(np.uint32))).bits_as(_FLOAT) - (float(base) + (self.zero or 0))

    def floats(self, panel: Pointer, row: int) -> list[Val]:
        return [word.bits_as(_FLOAT) for word in self.load(panel, row)]
