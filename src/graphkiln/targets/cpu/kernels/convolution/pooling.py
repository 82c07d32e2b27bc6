"""How a pool becomes kernels, in time that does not grow with its window's area.

A large window is pooled along one axis at a time. Along an axis, a long window is a few short ones:

    parts[i] = combine(x[i], ..., x[i + part - 1])              by the same method again
    y[i]     = combine(parts[i], parts[i + part], ..., and the few taps that are left over)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from graphkiln.ir import Dim, Node, dims
from graphkiln.ops import Pool, Window
from graphkiln.ops.reductions import Combiner
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.targets.cpu.kernels.convolution.planar import slide_in_planes, suits_planes
from graphkiln.targets.cpu.kernels.convolution.sliding import channels_first, channels_last, slide
from graphkiln.targets.cpu.kernels.lowerings import lowers

# A further pass over memory costs about as much as this many taps for each element.
_TAPS_PER_PASS = 12
_PARTS = range(8, 3, -1)  # of a long window; several are tried, in the hope of leaving no taps over
_MAX_OVERHANG = 4096  # parts are stored for the padding too, which must not dwarf the input


class _Axis(NamedTuple):
    """A window's fields, for one axis."""

    taps: int
    stride: int
    dilation: int
    before: Dim
    output: Dim


class _Pooler(NamedTuple):
    combine: Combiner
    one_pass: Callable[[Formula, Window], Formula]

    def along(self, x: Formula, axis: int, window: _Axis) -> Formula:
        if not _repays_parts(window, x.shape[2 + axis]):
            return self._directly(x, axis, window)
        taps, stride, dilation, before, output = window
        count = min(_PARTS, key=lambda count: taps % count > 0)
        part, rest = divmod(taps, count)
        starts = dims.maximum((output - 1) * stride + (count - 1) * part * dilation + 1, 0)
        parts = self.along(x, axis, _Axis(part, 1, dilation, before, starts))
        total = self._directly(parts, axis, _Axis(count, stride, part * dilation, 0, output))
        if not rest:
            return total
        left_over = window._replace(taps=rest, before=before - count * part * dilation)
        return apply(self.combine, total, self._directly(x, axis, left_over))

    def _directly(self, x: Formula, axis: int, window: _Axis) -> Formula:
        axes = [window if at == axis else _Axis(1, 1, 1, 0, size) for at, size in enumerate(x.shape[2:])]
        return self.one_pass(x, Window(*zip(*axes, strict=True)))


def _repays_parts(window: _Axis, size: Dim) -> bool:
    reach = window.taps * window.dilation
    is_long = window.taps > 2 * _TAPS_PER_PASS * window.stride
    has_few_outputs = dims.known_le(window.output, 2 * _TAPS_PER_PASS)
    return is_long and not has_few_outputs and dims.known_le(reach, dims.maximum(size, _MAX_OVERHANG))


@lowers(Pool)
def _lower_pool(s: Scheduler, node: Node) -> Formula:
    (value,), window, combine = node.inputs, node.op.window, node.op.combine
    in_planes = suits_planes(s[value], window)
    x = s.contiguous(value, -1 if in_planes else 1)

    def one_pass(x: Formula, window: Window) -> Formula:
        x = x if in_planes else channels_last(x)
        x = x if x.is_stored else s.copy(x)
        if in_planes:
            return slide_in_planes(s, x, window, combine)
        return channels_first(slide(s, x, window, combine))

    # Taps for each input element. Vectors along the width also pay for the elements that a stride skips.
    reads = math.prod(window.kernel) / math.prod(window.strides[:-1] if in_planes else window.strides)
    if reads <= _TAPS_PER_PASS:
        return one_pass(x, window).cast(value.dtype)
    fields = zip(window.kernel, window.strides, window.dilations, window.before, window.output, strict=True)
    for axis, along in enumerate(map(_Axis._make, fields)):
        if along != _Axis(1, 1, 1, 0, x.shape[2 + axis]):
            x = _Pooler(combine, one_pass).along(x, axis, along)
    return x.cast(value.dtype)
