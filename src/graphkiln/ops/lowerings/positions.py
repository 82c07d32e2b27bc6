"""Where the taps of windows lie in an image, as tensors of integers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from graphkiln.ir import Shape, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.windows import Window


def tap_positions(g: Builder, window: Window) -> list[Value]:
    """For each axis, where every tap of every window lies. They broadcast to `[*kernel, *output]`."""
    shape = (*window.kernel, *window.output)
    fields = zip(window.strides, window.dilations, window.before, strict=True)
    return [
        g.positions(shape, window.rank + axis) * stride + g.positions(shape, axis) * dilation - before
        for axis, (stride, dilation, before) in enumerate(fields)
    ]


def flat_position(positions: Sequence[Value], space: Shape) -> Value:
    flat = positions[0]
    for position, size in zip(positions[1:], space[1:], strict=True):
        flat = flat * size + position
    return flat


def all_inside(positions: Sequence[Value], space: Shape) -> Value:
    return reduce(Value.__and__, ((at >= 0) & (at < size) for at, size in zip(positions, space, strict=True)))
