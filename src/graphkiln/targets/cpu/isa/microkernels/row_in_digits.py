"""Floats times narrow weights, on an integer instruction. It is for one row, as in a decoder's step.

Converting each weight to a float would take longer than reading it. So the row is converted instead. Each
block of it becomes integers with one exponent, and these are cut into signed digits of 8 or 16 bits:

    for each block, and each digit:
        sums[digit] = digit[block] @ codes[block]                  exactly
    total += (sums[0] + base * sums[1] + ...) * the block's step * the codes' scale

An element is off by at most 2**-22 of its block's largest, or 2**-14 under `precision="fast"`. A model
may allow its rows a single byte, and then this is the quickest way for any number of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import ClassVar

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val, Variable
from graphkiln.targets.cpu.emit.conversions import nearest_int32
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.isa.microkernel import FetchAhead, Microkernel, Sums
from graphkiln.targets.cpu.isa.microkernels.byte_dot import add_fours
from graphkiln.targets.cpu.isa.microkernels.int16_pairs import add_pairs, added_in_turn
from graphkiln.targets.cpu.isa.microkernels.saturating_byte_dot import byte_pairs, widened_sum
from graphkiln.targets.cpu.isa.microkernels.scaled_codes import ScaledCodes

_FLOAT, _INT = DType.FLOAT32, DType.INT32
_EXPONENT = 0x7F800000  # the bits of a float32 that hold it
_FULL_BITS, _FAST_BITS = 22, 14  # of a magnitude: three or two bytes, less a sign and a carry
_BYTE_BITS = 7
_BYTE_ROWS = 4  # their sums and the unpacked codes fill the registers
_SMALLEST = 2.0**-100  # a block's step must stay a normal float
_WORDS_IN_INT16 = 4  # of 4-bit codes: a lane then sums 16 products of at most 15 * 128


class _Word(IntEnum):
    """The layout of one block of a converted row. Each digit's elements follow the shifts."""

    STEP = 0  # what 1 in the lowest digit is worth
    SUM = 1  # of the floats
    SHIFTS = 2  # for each digit, what its sums are moved by, to take the zero code out


@dataclass(frozen=True, kw_only=True)
class RowInDigits(Microkernel):
    """A block of a converted row times a block of the panel that `blocks` describes. It uses a byte dot."""

    blocks: ScaledCodes
    magnitude_bits: int
    is_signed: bool = False  # the instruction takes the codes as signed bytes

    converts_rows = True
    digit_dtype: ClassVar[DType] = DType.INT8

    @property
    def digits(self) -> int:
        return self.magnitude_bits // self.digit_dtype.bits + 1

    @property
    def words(self) -> int:
        return self._first_word(self.digits)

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
        """What flipping their top bits subtracts from codes, to make them signed."""
        return 128 if self.blocks.bits == 8 and self.is_signed else 0

    @property
    def parts(self) -> int:
        """A word of codes is multiplied in this many parts: its even codes, and then its odd ones."""
        return self.digit_dtype.bits // self.blocks.bits

    def _first_word(self, digit: int) -> int:
        return _Word.SHIFTS + self.digits + digit * self.blocks.block * self.digit_dtype.itemsize // 4

    def step(self, rows: Sequence[Pointer], panel: Pointer, sums: Sums, fetch_ahead: FetchAhead) -> None:
        f, digits = panel.f, range(self.digits)
        fetch_ahead(self.blocks.parameter_rows)
        lefts = [row.of(_INT) + self._first_word(digit) for row in rows for digit in digits]
        wholes = [[f.variable(0, _INT, self.lanes) for _ in range(self.vectors)] for _ in lefts]
        count = self.blocks.block // self.blocks.codes_in_word
        together = math.gcd(count, _WORDS_IN_INT16)
        for first in f.range(0, count, together):
            fetch_ahead(together)
            self._add_words(wholes, lefts, panel, [first + n for n in range(together)])
        for number, (row, totals) in enumerate(zip(rows, sums, strict=True)):
            self._add_scaled(totals, wholes[number * self.digits :][: self.digits], row, panel)

    def _add_scaled(self, totals: Sequence[Variable], wholes: Sums, row: Pointer, panel: Pointer) -> None:
        scales, *zeros = (self.blocks.floats(panel, index) for index in range(self.blocks.parameter_rows))
        shifts = [row.of(_INT)[_Word.SHIFTS + digit] for digit in range(self.digits)]
        for column, (total, scale) in enumerate(zip(totals, scales, strict=True)):
            *lower, product = (
                (x[column].value + shift).to(_FLOAT) for x, shift in zip(wholes, shifts, strict=True)
            )
            for digit in reversed(lower):
                product = product.fma(2**self.digit_dtype.bits, digit)
            product *= row[_Word.STEP]
            if zeros:
                product = (self.centre - zeros[0][column]).fma(row[_Word.SUM], product)
            total.value = product.fma(scale, total.value)

    def _add_words(
        self, sums: Sums, lefts: Sequence[Pointer], panel: Pointer, indices: Sequence[Int]
    ) -> None:
        for index in indices:
            packed = self.load(panel, self.blocks.parameter_rows + index)
            for part in range(self.parts):
                codes = [self._part(word, part) for word in packed]
                for digit, digit_sums in zip(lefts, sums, strict=True):
                    left = digit[index * self.parts + part].spread(self.lanes)
                    for total, right in zip(digit_sums, codes, strict=True):
                        total.value = self.add(total.value, left, right)

    def _part(self, word: Val, part: int) -> Val:
        """Each code gets as many bits as a digit."""
        if self.parts == 1:
            return (word ^ self.flipped * 0x01010101).to(_INT)
        digits = word.bits_as(DType.UINT16) >> part * self.blocks.bits
        return (digits & (0x0F0F if self.blocks.bits == 4 else 0xFF)).bits_as(_INT)

    def add(self, total: Val, left: Val, right: Val) -> Val:
        return add_fours(total, right, left)

    @property
    def converter(self) -> Microkernel:
        return replace(self, vectors=1, blocks=replace(self.blocks, vectors=1))

    def convert_step(self, source: Pointer, count: int, out: Pointer) -> Val:
        f, block, out = source.f, self.blocks.block, out.of(_INT)
        lanes = Lanes(math.gcd(block, 32))
        largest, total = (f.variable(0, _INT, lanes.width) for _ in range(2))
        for start in f.range(0, block, lanes.width):  # as integers, so that NaN is the largest
            largest.value = largest.value.at_least(abs((source + start).load(lanes)).bits_as(_INT))
        peak = largest.value.fold(Val.at_least)
        power = (peak & _EXPONENT).bits_as(_FLOAT)
        step = power.at_least(_SMALLEST) * 2.0 ** (1 - self.magnitude_bits)
        if self.magnitude_bits == _BYTE_BITS:  # it has no bit to spare, so the step is no power of two
            step = peak.bits_as(_FLOAT).at_least(_SMALLEST) / (2**_BYTE_BITS - 1)

        word = self.blocks.codes_in_word
        order = sorted(range(lanes.width), key=lambda n: (n // word, n % self.parts))
        for start in f.range(0, block, lanes.width):
            whole = nearest_int32((source + start).load(lanes) * (1 / step)).shuffle(order)
            total.value += whole
            for place, digit in enumerate(self._digits_of(whole)):
                ((out + self._first_word(place)).of(self.digit_dtype) + start).store(
                    digit.to(self.digit_dtype)
                )

        block_sum = total.value.fold(Val.__add__)
        out.of(_FLOAT)[_Word.STEP], out.of(_FLOAT)[_Word.SUM] = step, block_sum.to(_FLOAT) * step
        for place, digit in enumerate(self._digits_of(block_sum)):
            out[_Word.SHIFTS + place] = digit * (self.flipped - self.centre)
        return peak.eq(0) | ((power >= _SMALLEST) & (power <= 1 / _SMALLEST))

    def _digits_of(self, x: Val) -> Iterator[Val]:
        """Lowest first. All but the last fit `digit_dtype`, and that holds what is left."""
        bits = self.digit_dtype.bits
        for _ in range(self.digits - 1):
            yield (digit := x << 32 - bits >> 32 - bits)
            x = (x - digit) >> bits
        yield x


class _NibblesWithoutDot(RowInDigits):
    """With x86's `pmaddubsw`. Codes of 4 bits are so small that several words' products fit an int16."""

    def _add_words(
        self, sums: Sums, lefts: Sequence[Pointer], panel: Pointer, indices: Sequence[Int]
    ) -> None:
        short = [[panel.f.variable(0, DType.INT16, 2 * self.lanes) for _ in digit] for digit in sums]
        super()._add_words(short, lefts, panel, indices)
        for total, part in zip(itertools.chain(*sums), itertools.chain(*short), strict=True):
            total.value = widened_sum(total.value, part.value)

    def add(self, total: Val, left: Val, right: Val) -> Val:
        return added_in_turn(total, byte_pairs(right, left))


class _BytesWithoutDot(RowInDigits):
    """Codes of 8 bits would saturate `pmaddubsw`, so they meet digits of 16."""

    digit_dtype = DType.INT16

    def add(self, total: Val, left: Val, right: Val) -> Val:
        return add_pairs(total, left.bits_as(DType.INT16), right.bits_as(DType.INT16))


def for_one_row(machine: Machine, blocks: ScaledCodes, is_fast: bool) -> RowInDigits | None:
    return _offered(machine, blocks, _FAST_BITS if is_fast else _FULL_BITS, 1)


def for_rows_of_bytes(machine: Machine, blocks: ScaledCodes) -> RowInDigits | None:
    found = _offered(machine, blocks, _BYTE_BITS, _BYTE_ROWS)
    return found if found and found.digit_dtype is DType.INT8 else None


def _offered(machine: Machine, blocks: ScaledCodes, bits: int, rows: int) -> RowInDigits | None:
    if blocks.block % 16 or not (machine.dot_bytes or "avx2" in machine.features):
        return None
    kind = RowInDigits if machine.dot_bytes else _NibblesWithoutDot if blocks.bits == 4 else _BytesWithoutDot
    is_signed = machine.dot_bytes is DType.INT8
    like = kind.on(machine, _FLOAT, rows=rows, blocks=blocks, magnitude_bits=bits, is_signed=is_signed)
    return replace(like, vectors=blocks.vectors, panel_dtype=blocks.panel_dtype)
