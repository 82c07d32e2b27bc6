"""The step of a register tile whose weights are small integers, with a scale for each block."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit import Function, Int, Val
from graphkiln.targets.cpu.kernels.matmul.dot import Dot, PanelRows

_FLOAT = DType.FLOAT32
_HALF_WORD = 16  # bits: the codes in the low half of a word lie within a float's mantissa


@dataclass(frozen=True)
class BlockDot(Dot):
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
    def rows(self) -> int:
        return self.parameter_rows + -(-self.block // self.codes_in_word)

    @property
    def parameter_rows(self) -> int:
        return 2 if self.zero is None else 1

    def terms(self, panel: PanelRows, dtype: DType) -> Iterator[tuple[Int, list[Val]]]:
        scales = floats(panel, 0)
        for word, codes in self._centred_codes(panel):
            yield word, list(map(Val.__mul__, codes, scales))

    def _centred_codes(self, panel: PanelRows) -> Iterator[tuple[Int, list[Val]]]:
        zeros = floats(panel, 1) if self.zero is None else None

        def unpack(row: Int, count: int) -> Iterator[tuple[Int, list[Val]]]:
            packed = panel.load(row + self.parameter_rows)
            for place in range(count):
                codes = [self._code(word, place) for word in packed]
                yield (
                    row * self.codes_in_word + place,
                    list(map(Val.__sub__, codes, zeros)) if zeros else codes,
                )

        whole, rest = divmod(self.block, self.codes_in_word)
        for row in panel.start.f.range(whole):
            yield from unpack(row, self.codes_in_word)
        yield from unpack(whole, rest) if rest else ()

    def _code(self, word: Val, place: int) -> Val:
        """Less the common zero. It stays in place, in a float whose exponent makes its last bit worth 1."""
        half, shift = divmod(place * self.bits, _HALF_WORD)
        base = np.float32(2 ** (23 - shift))
        field = (word >> half * _HALF_WORD) & ((2**self.bits - 1) << shift)
        return (field | int(base.view(np.uint32))).bits_as(_FLOAT) - (float(base) + (self.zero or 0))


def floats(panel: PanelRows, row: int) -> list[Val]:
    return [word.bits_as(_FLOAT) for word in panel.load(row)]


def widen(f: Function, dot: BlockDot, vectors: int) -> None:
    """Writes some blocks of a panel as a panel of float32, for many rows to share."""
    panel = f.pointer_parameter(DType.UINT32)
    wide = f.pointer_parameter(_FLOAT)
    blocks = f.integer_parameter()
    lanes = f.machine.lanes()
    for block in f.range(blocks):
        rows = PanelRows(panel + block * (dot.rows * vectors * lanes), DType.UINT32, lanes, vectors)
        for word, weights in dot.terms(rows, _FLOAT):
            for index, vector in enumerate(weights):
                (wide + ((block * dot.block + word) * vectors + index) * lanes).store(vector)
