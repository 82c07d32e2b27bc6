"""Tells a register tile where its left operand is: a pointer for each row and each tap of a window."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir import Dim, DType
from graphkiln.schedule.formulas import Formula
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.kernels.matmul.tile import TABLE_WIDTH
from graphkiln.targets.cpu.kernels.writer import Writer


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
    rows: int  # of a whole tile
    left: Formula  # [*groups, *rows], at each row's first element
    group_rank: int
    window: Sequence[TapAxis]
    coordinates: Sequence[Formula]  # of each row's first tap, on each padded axis
    padding: Formula | None  # the row that a tap outside the input reads
    skips_padding: bool

    def fill(self, group_position: Sequence[Int], first_row: Int, height: Val) -> tuple[Val, Val] | None:
        """Gives the start and stop of the taps that matter, if the others may be skipped."""
        k, formulas = self.k, [self.left, *self.coordinates]
        row_shape = self.left.shape[self.group_rank :]
        if not self.window and len(row_shape) == 1:
            first, stride = k.address(self.left, [*group_position, first_row]), k.size(self.left.strides[-1])
            for row in range(self.rows):
                self.start[row] = (first + row * stride).address
            return None
        columns = [k.stack(TABLE_WIDTH) if self.window else self.start for _ in formulas]
        for index, position in self._row_positions(first_row, height, row_shape):
            here = [*group_position, *position]
            columns[0][index] = k.address(self.left, here).address
            for column, coordinate in zip(columns[1:], self.coordinates, strict=True):
                column[index] = k.offset(coordinate.strides, here) + k.size(coordinate.load.offset)
        if not self.window:
            return None
        addresses, *coordinates = (column.load(Lanes(TABLE_WIDTH)) for column in columns)
        self._fill_taps(self.window, 0, addresses, coordinates, None)
        may_skip = self.skips_padding and self.window[0].taps > 1 and self.window[0].limit is not None
        return self._taps_inside(coordinates[0], height) if may_skip else None

    def _taps_inside(self, outermost: Val, height: Val) -> tuple[Val, Val]:
        """Leaves out the slices at either end of the window's first axis that are padding for every row."""
        k, (axis, *inner) = self.k, self.window
        assert axis.limit is not None
        in_tile = (k.lane_numbers(TABLE_WIDTH) < height).select(
            outermost, outermost.shuffle([0] * TABLE_WIDTH)
        )
        slice_taps = math.prod(other.taps for other in inner)

        def taps_before(distance: Val) -> Val:
            return (distance.at_least(0) + axis.dilation - 1) // axis.dilation * slice_taps

        highest, lowest = in_tile.fold(Val.at_least), in_tile.fold(Val.at_most)
        return taps_before(-highest), taps_before(k.size(axis.limit) - lowest)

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
