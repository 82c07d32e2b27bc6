"""Tells a register tile where its left operand is: a pointer for each row and each tap of a window."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir import Dim, DType
from graphkiln.schedule.formulas import Formula
from graphkiln.targets.cpu.code import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.kernels.tile import TABLE_WIDTH, TILE_ROWS
from graphkiln.targets.cpu.writer import Writer


class TapAxis(NamedTuple):
    """One axis of a convolution's window."""

    taps: int
    stride: Dim  # in elements of the input, from one tap to the next
    dilation: int
    limit: Dim | None  # the input's size, or None if no tap can fall outside it


@dataclass
class RowTable:
    k: Writer
    start: Pointer
    left: Formula  # [*groups, *rows], at each row's first element
    group_rank: int
    window: Sequence[TapAxis]
    coordinates: Sequence[Formula]  # of each row's first tap, on each padded axis
    padding: Formula | None  # the row that a tap outside the input reads

    def fill(self, group_position: Sequence[Int], first_row: Int, height: Val) -> None:
        k, formulas = self.k, [self.left, *self.coordinates]
        row_shape = self.left.shape[self.group_rank :]
        if not self.window and len(row_shape) == 1:
            first, stride = k.address(self.left, [*group_position, first_row]), k.size(self.left.strides[-1])
            for row in range(TILE_ROWS):
                self.start[row] = (first + row * stride).address
            return
        columns = [k.stack(TABLE_WIDTH) if self.window else self.start for _ in formulas]
        for index, position in self._row_positions(first_row, height, row_shape):
            here = [*group_position, *position]
            columns[0][index] = k.address(self.left, here).address
            for column, coordinate in zip(columns[1:], self.coordinates, strict=True):
                column[index] = k.offset(coordinate.strides, here) + k.size(coordinate.load.offset)
        if self.window:
            addresses, *coordinates = (column.load(Lanes(TABLE_WIDTH)) for column in columns)
            self._fill_taps(self.window, 0, addresses, coordinates, None)

    def _row_positions(
        self, first_row: Int, height: Val, shape: Sequence[Dim]
    ) -> Iterator[tuple[Int, list[Val]]]:
        """Counts like an odometer, which is much quicker than dividing for each row."""
        k = self.k
        digits = [k.variable(index) for index in k.unravel(first_row, shape)]
        for row in k.range(height):
            yield row, [digit.value for digit in digits]
            carry: Int = 1
            for digit, size in zip(digits[:0:-1], shape[:0:-1], strict=True):
                following = digit.value + carry
                wraps = following.eq(k.size(size))
                digit.value, carry = wraps.select(0, following), wraps.to(DType.INT64)
            digits[0].value += carry

    def _fill_taps(
        self,
        axes: Sequence[TapAxis],
        tap: Int,
        addresses: Val,
        coordinates: Sequence[Val],
        inside: Val | None,
    ) -> None:
        k = self.k
        if not axes:
            if inside is not None and self.padding:
                addresses = inside.select(addresses, k.start_of(self.padding).address)
            (self.start + tap * TABLE_WIDTH).store(addresses)
            return
        axis, *inner = axes
        for index in k.range(axis.taps):
            within, rest = inside, coordinates
            if axis.limit is not None:
                fits = (coordinates[0] + index * axis.dilation).is_index_below(k.size(axis.limit))
                rest = coordinates[1:]
                within = fits if inside is None else inside & fits
            moved = addresses + index * k.size(axis.stride * self.left.dtype.itemsize)
            self._fill_taps(inner, tap * axis.taps + index, moved, rest, within)
