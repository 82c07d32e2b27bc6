"""One row of floats times narrow weights, on the byte dot instruction: a decoder's step.

Converting each weight to a float would take longer than reading it. So the row is converted instead. Each
block of it becomes integers of 23 bits with one exponent, and these are cut into three signed bytes, or
digits. An element is then off by at most 2**-22 of its block's largest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit import Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.emit.conversions import nearest_int32
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.isa.microkernel import FetchAhead, Microkernel, Sums
from graphkiln.targets.cpu.isa.microkernels.byte_dot import ByteDot
from graphkiln.targets.cpu.isa.microkernels.saturating_byte_dot import SaturatingByteDot
from graphkiln.targets.cpu.isa.microkernels.scaled_codes import ScaledCodes

_FLOAT, _INT = DType.FLOAT32, DType.INT32
_DIGITS = 3  # bytes that hold as much as a float32's mantissa
_EXPONENT = 0x7F800000  # the bits of a float32 that hold it
_MAGNITUDE_BITS = 22  # leaves the top digit room for the sign and a carry
_SMALLEST = 2.0**-100  # a block's step must stay a normal float


class _Word(IntEnum):
    """The layout of one block of a converted row."""

    STEP = 0  # what 1 in the lowest digit is worth
    SUM = 1  # of the floats
    STARTS = 2  # for each digit, what its sums start from, to take the zero code out
    DIGITS = STARTS + _DIGITS  # the bytes of each digit in turn


@dataclass(frozen=True, kw_only=True)
class RowAsBytes(Microkernel):
    """A block of a converted row times a block of the panel that `blocks` describes."""

    blocks: ScaledCodes
    byte_dot: ByteDot

    @property
    def words(self) -> int:
        return _Word.DIGITS + _DIGITS * self.blocks.block // 4

    @property
    def elements(self) -> int:
        return self.blocks.block

    @property
    def panel_rows(self) -> int:
        return self.blocks.panel_rows

    @property
    def centre(self) -> int:
        """The code that the integer sums count from."""
        return 2 ** (self.blocks.bits - 1) if self.blocks.zero is None else self.blocks.zero

    @property
    def flipped(self) -> int:
        """What flipping their top bits subtracts from codes, for an instruction that takes signed bytes."""
        return 128 if self.blocks.bits == 8 and self.byte_dot.left_dtype is DType.INT8 else 0

    def step(self, rows: Sequence[Pointer], panel: Pointer, sums: Sums, fetch_ahead: FetchAhead) -> None:
        (row,), (row_totals,) = rows, sums
        # Memory is read in order, for the hardware's prefetcher.
        scales, *zeros = (self.blocks.floats(panel, index) for index in range(self.blocks.parameter_rows))
        digits = self._digit_sums(row.of(_INT), panel)
        for column, (total, scale) in enumerate(zip(row_totals, scales, strict=True)):
            low, middle, high = (digit[column].value.to(_FLOAT) for digit in digits)
            product = high.fma(65536, middle.fma(256, low)) * row[_Word.STEP]
            if zeros:
                product = (self.centre - zeros[0][column]).fma(row[_Word.SUM], product)
            total.value = product.fma(scale, total.value)

    def _digit_sums(self, row: Pointer, panel: Pointer) -> list[list[Variable]]:
        f, blocks = row.f, self.blocks
        starts = (row[_Word.STARTS + digit].spread(self.lanes) for digit in range(_DIGITS))
        sums = [[f.variable(start) for _ in range(self.vectors)] for start in starts]
        parts, digit_words = 8 // blocks.bits, blocks.block // 4
        for index in f.range(digit_words // parts):
            packed = self.load(panel, blocks.parameter_rows + index)
            for part in range(parts):
                codes = [self._bytes(word, part) for word in packed]
                for digit, digit_sums in enumerate(sums):
                    left = row[_Word.DIGITS + digit * digit_words + index * parts + part].spread(self.lanes)
                    for total, four in zip(digit_sums, codes, strict=True):
                        total.value = self.byte_dot.add(total.value, four, left)
        return sums

    def _bytes(self, word: Val, part: int) -> Val:
        if self.blocks.bits == 4:
            return ((word >> 4 * part) & 0x0F0F0F0F).to(_INT)
        return (word ^ self.flipped * 0x01010101).to(_INT)

    def convert_step(self, source: Pointer, count: int, out: Pointer) -> Val:
        f, block = source.f, self.blocks.block
        lanes = Lanes(math.gcd(block, 32))
        largest, total = (f.variable(0, _INT, lanes.width) for _ in range(2))
        for start in f.range(0, block, lanes.width):  # as integers, so that NaN is the largest
            largest.value = largest.value.at_least(abs((source + start).load(lanes)).bits_as(_INT))
        peak = largest.value.fold(Val.at_least)
        power = (peak & _EXPONENT).bits_as(_FLOAT)
        step = power.at_least(_SMALLEST) * 2.0 ** (1 - _MAGNITUDE_BITS)

        # The low halves of a word's bytes hold the even codes, and the high halves the odd ones.
        order = [
            n // 8 * 8 + n % 4 * 2 + n // 4 % 2 if self.blocks.bits == 4 else n for n in range(lanes.width)
        ]
        for start in f.range(0, block, lanes.width):
            whole = nearest_int32((source + start).load(lanes) * (1 / step)).shuffle(order)
            total.value += whole
            for place, digit in enumerate(_digits(whole)):
                ((out + _Word.DIGITS).of(DType.INT8) + place * block + start).store(digit.to(DType.INT8))

        block_sum = total.value.fold(Val.__add__)
        out.of(_FLOAT)[_Word.STEP], out.of(_FLOAT)[_Word.SUM] = step, block_sum.to(_FLOAT) * step
        for place, digit in enumerate(_digits(block_sum)):
            out[_Word.STARTS + place] = digit * (self.flipped - self.centre)
        return peak.eq(0) | ((power >= _SMALLEST) & (power <= 1 / _SMALLEST))


def for_one_row(machine: Machine, blocks: ScaledCodes) -> RowAsBytes | None:
    cannot_saturate = "avx2" in machine.features and blocks.bits == 4
    if blocks.block % 16 or not (machine.dot_bytes or cannot_saturate):
        return None
    kind = ByteDot if machine.dot_bytes else SaturatingByteDot
    byte_dot = kind.on(machine, _INT, left_dtype=machine.dot_bytes or DType.UINT8)
    like = RowAsBytes.on(machine, _FLOAT, rows=1, blocks=blocks, byte_dot=byte_dot)
    return replace(like, vectors=blocks.vectors, panel_dtype=blocks.panel_dtype)


def _digits(x: Val) -> Iterator[Val]:
    """In base 256, lowest first. All but the last are signed bytes, and that holds what is left."""
    for _ in range(_DIGITS - 1):
        yield (digit := x << 24 >> 24)
        x = (x - digit) >> 8
    yield x
