"""Loads and stores of elements that are evenly spaced. A gather or a scatter is the last resort."""

from __future__ import annotations

from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.emit.values import joined

MAX_SHUFFLED_STRIDE = 4  # up to here, loading the gaps too and shuffling them away is quicker than a gather


def load_strided(start: Pointer, stride: Int, lanes: Lanes) -> Val:
    f, width = start.f, lanes.width
    if width == 1:
        return start.load()
    if isinstance(stride, int) and lanes.mask is None:
        if stride == -1:
            return (start + (1 - width)).load(lanes).shuffle(reversed(range(width)))
        if 1 < stride <= min(MAX_SHUFFLED_STRIDE, width):
            return _every_nth(start, stride, width)
    if isinstance(stride, int):
        return start.gather(f.lane_numbers(width) * stride, lanes)
    value = f.variable(0, start.dtype, width)
    for case in f.switch(stride, (1, 0, 2)):  # an open stride may turn out dense, or to be a broadcast
        if case == 2:
            value.value = start.gather(f.lane_numbers(width) * stride, lanes)
        else:
            value.value = start.load(lanes) if case else start.load()
    return value.value


def store_strided(start: Pointer, stride: Int, value: Val, lanes: Lanes) -> None:
    is_one = stride == 1 if isinstance(stride, int) else stride.eq(1)
    for is_dense in start.f.either(lanes.width == 1 or is_one):
        if is_dense:
            start.store(value, lanes)
        else:
            start.scatter(start.f.lane_numbers(lanes.width) * stride, value, lanes)


def _every_nth(start: Pointer, stride: int, width: int) -> Val:
    """The last vector is moved back to end at the last element, since the tensor may end there too."""
    back, last = stride - 1, (stride - 1) * width
    vectors = [(start + at).load(Lanes(width)) for at in (*range(0, last, width), last - back)]
    return joined(vectors).shuffle(at + back * (at >= last) for at in range(0, stride * width, stride))
