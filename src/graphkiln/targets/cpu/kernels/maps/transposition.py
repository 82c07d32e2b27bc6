"""Transposes a small matrix, for a kernel that wants its lanes along the other axis.

for each square block:  load its rows, turn them in registers, and store them as columns
"""

from __future__ import annotations

from typing import NamedTuple

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit import Function, Int, Lanes, Pointer
from graphkiln.targets.cpu.emit.values import transposed


class Matrix(NamedTuple):
    start: Pointer
    pitch: Int  # from one row to the next


def transpose(f: Function, source: Matrix, destination: Matrix, rows: Int, columns: Int) -> None:
    """`rows` and `columns` are those of the source."""
    f.call(f.unit.shared(_transpose, source.start.dtype), *source, *destination, rows, columns)


def _transpose(f: Function, dtype: DType) -> None:
    source, source_pitch = f.pointer_parameter(dtype), f.integer_parameter()
    destination, pitch = f.pointer_parameter(dtype), f.integer_parameter()
    rows, columns, side = f.integer_parameter(), f.integer_parameter(), f.machine.lanes(dtype)
    block = f.stack(side * side, dtype)
    for top in f.range(0, rows, side):
        height = (rows - top).at_most(side)
        for left in f.range(0, columns, side):
            width = (columns - left).at_most(side)
            corner, out = source + top * source_pitch + left, destination + left * pitch + top
            for is_whole in f.either(width.eq(side) & height.eq(side)):
                if is_whole:
                    vectors = [(corner + row * source_pitch).load(Lanes(side)) for row in range(side)]
                    for row, vector in enumerate(transposed(vectors)):
                        (out + row * pitch).store(vector)
                    continue
                along, down = f.first_lanes(width, side), f.first_lanes(height, side)
                starts = (corner + (height - 1).at_most(row) * source_pitch for row in range(side))
                for row, vector in enumerate(transposed([start.load(along) for start in starts])):
                    (block + row * side).store(vector)
                for line in f.range(width):
                    (out + line * pitch).store((block + line * side).load(Lanes(side)), down)
