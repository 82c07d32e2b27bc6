"""Convolutions whose groups have too few outputs to fill a vector of a matrix product."""

from __future__ import annotations

import math

from graphkiln.ir import Node
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.targets.cpu.kernels.convolution.planar import FEW_CHANNELS, slide_in_planes, suits_planes
from graphkiln.targets.cpu.kernels.convolution.sliding import channels_first, channels_last, slide, taps_first

_MAX_PLANAR_TAPS = 25  # with more, a load for each tap costs more than moving many channels innermost


def with_few_outputs(s: Scheduler, node: Node) -> Formula | None:
    """The result of a `Conv`, or None if it is not of this kind."""
    (x, weights), window, groups, wide = node.inputs, node.op.window, node.op.groups, node.output.dtype.wide
    outputs, depth = weights.shape[:2]
    if not (isinstance(outputs, int) and wide.is_float):
        return None
    multiplier = outputs // groups
    is_small_depthwise = (
        depth == 1 and multiplier <= FEW_CHANNELS and math.prod(window.kernel) <= _MAX_PLANAR_TAPS
    )
    if (outputs <= FEW_CHANNELS or is_small_depthwise) and suits_planes(s[x], window):
        source = s.contiguous(x, -1, wide)
        result = slide_in_planes(s, source, window, "add", s.copy(s[weights].cast(wide)), groups)
    elif depth == 1 and groups > 1 and 1 < multiplier <= s.target.machine.lanes(wide) // 2:
        # With each channel repeated for its outputs, this is a plain depthwise convolution.
        source = channels_last(s.store(x)).cast(wide)
        repeated = s.copy(source.viewed((*source.shape, 1)).broadcast((*source.shape, multiplier)))
        repeated = repeated.viewed((*source.shape[:-1], outputs))
        result = channels_first(slide(s, repeated, window, "add", s.copy(taps_first(s[weights]))))
    else:
        return None
    return result.cast(node.output.dtype)
