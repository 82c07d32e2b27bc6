"""The arithmetic of Winograd's F(4, 3) and F(2, 3): 4 or 2 outputs of a 3-tap filter from 6 or 4 products.

    points = spread(pixels)                6 sums of the 6 inputs
    points *= WEIGHT_TRANSFORMS @ taps     the only multiplications
    outputs = gather(points)               4 sums of the 6 products

In two dimensions each step is done down the columns, and then along the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit import Function, Lanes, Val

F32 = DType.FLOAT32
LARGEST_SAFE = 1e15  # inputs and weights below this cannot overflow, however the points mix them
_MOST_UNEVEN = 2.0**14  # an even tile has 36; at this, errors are about 20 times their usual size

WEIGHT_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


def _spread_points(d: Sequence[Val]) -> list[Val]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd, near, far = d[2].fma(-4, d[4]), d[1].fma(-4, d[3]), d[4] - d[2], d[3] - d[1]
    first, last = d[0].fma(4, d[2].fma(-5, d[4])), d[1].fma(4, d[3].fma(-5, d[5]))
    return [first, even + odd, even - odd, far.fma(2, near), far.fma(-2, near), last]


def _gather_points(m: Sequence[Val]) -> list[Val]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        far_gap.fma(2, near_gap),
        far_sum.fma(4, near_sum),
        far_gap.fma(8, near_gap) + m[5],
    ]


def _along_each_axis(
    rank: int,
    side: int,
    transform: Callable[[Sequence[Val]], list[Val]],
    read: Callable[[int], Val],
    write: Callable[[int, Val], None],
) -> None:
    """Transform a line, or a square's columns and then its rows. Points are numbered row by row."""
    columns = [
        transform([read(row * side + column) for row in range(side)]) if rank == 2 else [read(column)]
        for column in range(side)
    ]
    for index, row in enumerate(zip(*columns, strict=True)):
        values = transform(row)
        for column, value in enumerate(values):
            write(index * len(values) + column, value)


def transform_input(f: Function, rank: int, side: int, is_ragged: bool) -> None:
    """From a table of pixels to their points. It also adds the pixels' squares to the vector at `energy`."""
    pixels, channels = f.pointer_parameter(), f.integer_parameter()
    points, pitch, energy = f.pointer_parameter(F32), f.integer_parameter(), f.pointer_parameter(F32)
    width = f.machine.lanes()
    squares = [f.variable(0, F32, width) for _ in range(2)]  # one sum alone would wait on itself
    for channel in f.range(0, channels, width):
        lanes = f.first_lanes(channels - channel if is_ragged else width, width)

        def read(point: int) -> Val:
            x, total = (pixels.pointer(point, F32) + channel).load(lanes), squares[point // side % 2]
            total.value = x.fma(x, total.value)
            return x

        _along_each_axis(
            rank, side, _spread_points, read, lambda point, x: (points + channel + point * pitch).store(x)
        )
    energy.store(energy.load(Lanes(width)) + squares[0].value + squares[1].value)


def is_wild(f: Function, count: int, is_ragged: bool) -> None:
    """Returns 1 if a tile's `energy`, the sum of its squares, dwarfs that of any of `count` pixels.

    A point mixes all of a tile's pixels, so every output is rounded as coarsely as the largest of them. That
    does no harm while each output reads some pixel of a like size. The caller picks pixels such that every
    output reads one.
    """
    pixels, channels, energy = f.pointer_parameter(), f.integer_parameter(), f.pointer_parameter(F32)
    width = f.machine.lanes()
    squares = [f.variable(0, F32, width) for _ in range(count)]
    for channel in f.range(0, channels, width):
        lanes = f.first_lanes(channels - channel if is_ragged else width, width)
        for index, total in enumerate(squares):
            x = (pixels.pointer(index, F32) + channel).load(lanes)
            total.value = x.fma(x, total.value)
    least = reduce(Val.at_most, (total.value.fold(Val.__add__) for total in squares))
    allowed = (least * _MOST_UNEVEN).at_most(LARGEST_SAFE**2)
    f.return_((~(energy.load(Lanes(width)).fold(Val.__add__) <= allowed)).to(DType.INT64))  # NaN is wild


def transform_output(f: Function, rank: int, side: int, width: int, pitch: int) -> None:
    points, pixels, lanes = f.pointer_parameter(F32), f.pointer_parameter(F32), Lanes(f.machine.lanes())
    for column in f.range(0, width, lanes.width):
        _along_each_axis(
            rank,
            side,
            _gather_points,
            lambda point: (points + column + point * pitch).load(lanes),
            lambda pixel, value: (pixels + column + pixel * width).store(value),
        )
