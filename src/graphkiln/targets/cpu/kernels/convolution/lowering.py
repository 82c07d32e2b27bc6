"""How a convolution becomes kernels. Activations are kept channels-last. The first of these that suits:

few outputs in a group       `small_groups.py`
depthwise, or tiny groups    `sliding.py`
3x3 or 1-D, with stride 1    `winograd.py`, if its estimate is the quicker
any other                    a matrix product whose rows are the output's pixels
"""

from __future__ import annotations

import dataclasses
import math

from graphkiln.ir import Dim, DType, Node, Shape, dims
from graphkiln.ops import Conv, Window
from graphkiln.ops.quantisation import IntegerConv
from graphkiln.ops.shape_rules import with_item
from graphkiln.schedule.expressions import Load
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.lowerings import pad
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.convolution.sliding import (
    channels_first,
    channels_last,
    is_padded,
    row_of,
    slide,
    taps_first,
)
from graphkiln.targets.cpu.kernels.convolution.small_groups import with_few_outputs
from graphkiln.targets.cpu.kernels.convolution.winograd_lowering import best_tile_size, winograd
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.matmul.floats import float_product
from graphkiln.targets.cpu.kernels.matmul.integers import integer_operand
from graphkiln.targets.cpu.kernels.matmul.packing import lengthened, pack
from graphkiln.targets.cpu.kernels.matmul.product import Product, against
from graphkiln.targets.cpu.kernels.matmul.row_table import TapAxis
from graphkiln.targets.cpu.kernels.writer import is_multiple

_FEW_CHANNELS = 8  # below this, a tap alone is too short a loop
_FEW_COLUMNS = 5  # of the output: below this, most of the block that a window slides along is idle


@lowers(Conv)
def _lower_conv(s: Scheduler, node: Node) -> Formula | list[Formula]:
    (x, weights), window, groups, wide = node.inputs, node.op.window, node.op.groups, node.output.dtype.wide
    depth = weights.shape[1]
    if not isinstance(depth, int) or depth == 0:
        return s.expand(node)
    if few := with_few_outputs(s, node):
        return few
    by_tap = taps_first(s[weights])
    if _slides(s, node, wide):
        result = slide(s, channels_last(s.contiguous(x, 1, wide)), window, "add", s.copy(by_tap))
    elif depth < _FEW_CHANNELS and groups == 1:
        result = _direct(s, *_padded(s, channels_last(s[x]).cast(wide), window), by_tap, groups)
    else:
        source = channels_last(s.contiguous(x, 1, wide))
        pixels = dims.product([x.shape[0], *window.output])
        product = float_product(s, wide, by_tap, pixels, weights.shape[0] // groups)
        microkernel = product.microkernel
        line, line_window, line_taps = _without_idle_axes(source, window, by_tap)
        tile = best_tile_size(s.target, line, line_window, line_taps, microkernel) if groups == 1 else None
        if tile and (constant := line_taps.array()) is not None:
            result = winograd(s, line, line_window, constant, tile)
            result = result.viewed((x.shape[0], *window.output, weights.shape[0]))
        else:
            if microkernel.converts_rows:
                source, window = _without_unread_pixels(source, window)
                source = product.left(s, source)
                by_tap = lengthened(s, product.right, -2, microkernel.elements)
            result = _direct(s, source, window, by_tap, groups, microkernel, Formula.filled((), 0, wide))
    return channels_first(result).cast(node.output.dtype)


@lowers(IntegerConv)
def _lower_integer_conv(s: Scheduler, node: Node) -> Formula | list[Formula]:
    (x, weights, zero), window, groups = node.inputs, node.op.window, node.op.groups
    depth = weights.shape[1]
    if not isinstance(depth, int) or depth == 0:
        return s.expand(node)
    by_tap, pixels = taps_first(s[weights]), dims.product([x.shape[0], *window.output])
    operand = integer_operand(s, x, by_tap, pixels, zero, weights.shape[0] // groups)
    step = operand.microkernel.elements
    if _slides(s, node, DType.INT32):
        sums = slide(s, channels_last(operand.stored(s, 1)), window, "add", s.copy(by_tap), operand.zero)
    elif groups > 1 and depth % step:
        return s.expand(node)
    else:
        window, lengthened_weights = _in_whole_steps(s, window, by_tap, operand.microkernel)
        if groups == 1 and (depth < _FEW_CHANNELS or depth % step):
            added_channels = lengthened_weights.shape[-2] - depth
            source, window = _padded(s, channels_last(operand.x), window, operand.zero, added_channels)
            sums = _direct(s, source, window, lengthened_weights, groups, operand.microkernel)
        else:
            source = channels_last(operand.stored(s, 1))
            sums = _direct(s, source, window, lengthened_weights, groups, operand.microkernel, operand.zero)
    return channels_first(operand.corrected(sums, by_tap, range(by_tap.rank - 1)))


def _in_whole_steps(
    s: Scheduler, window: Window, by_tap: Formula, microkernel: Microkernel
) -> tuple[Window, Formula]:
    """Adds zero weights: as channels, or as taps at the end of each row if that is no more work."""
    depth, taps = by_tap.shape[-2], window.kernel[-1]
    assert isinstance(depth, int)
    multiple = microkernel.elements // math.gcd(depth, microkernel.elements)
    more_taps, more_channels = -taps % multiple, -depth % microkernel.elements
    may_join_taps = window.dilations[-1] == 1 and not microkernel.may_saturate
    if not may_join_taps or more_taps * depth > more_channels * taps:
        return window, lengthened(s, by_tap, -2, microkernel.elements)
    kernel = (*window.kernel[:-1], taps + more_taps)
    return dataclasses.replace(window, kernel=kernel), lengthened(s, by_tap, -3, multiple)


def _without_idle_axes(x: Formula, window: Window, by_tap: Formula) -> tuple[Formula, Window, Formula]:
    """Exporters write a 1-D convolution with two axes. One that the window ignores can join the batch."""
    for axis in reversed(range(window.rank)):
        size = x.shape[1 + axis]
        is_idle = (window.kernel[axis], window.before[axis], window.output[axis]) == (1, 0, size)
        if window.rank > 1 and is_idle and (size == 1 or (axis == 0 and window.strides[0] == 1)):
            others = (n for at, n in enumerate(x.shape[1:]) if at != axis)
            if joined := x.reshaped((x.shape[0] * size, *others)):
                fields = (getattr(window, field.name) for field in dataclasses.fields(window))
                x, window = joined, Window(*(field[:axis] + field[axis + 1 :] for field in fields))
                by_tap = by_tap.viewed(by_tap.shape[:axis] + by_tap.shape[axis + 1 :])
    return x, window, by_tap


def _without_unread_pixels(x: Formula, window: Window) -> tuple[Formula, Window]:
    """A kernel of one tap skips pixels if it has a stride."""
    if math.prod(window.kernel) > 1 or any(is_padded(window, x.shape[1:-1])) or set(window.before) != {0}:
        return x, window
    picked = x.sliced((0,) * x.rank, (1, *window.strides, 1), (x.shape[0], *window.output, x.shape[-1]))
    return picked, dataclasses.replace(window, strides=(1,) * window.rank)


def _slides(s: Scheduler, node: Node, dtype: DType) -> bool:
    """Whether a vector of channels holds several whole groups, or one if no product would do better."""
    (outputs, depth), groups = node.inputs[1].shape[:2], node.op.groups
    fewest = 1 if dtype.is_float and nominal(node.output.shape[-1]) >= _FEW_COLUMNS else 2
    return groups > 1 and outputs == depth * groups and s.target.machine.lanes(dtype) % (fewest * depth) == 0


def _padded(
    s: Scheduler, x: Formula, window: Window, fill: Formula | None = None, added_channels: Dim = 0
) -> tuple[Formula, Window]:
    """A dense copy with its padding in place, so that a row of taps is one stretch of memory."""
    space = x.shape[1:-1]
    if not (added_channels or any(is_padded(window, space))):
        return s.copy(x), window
    sides = zip(window.before, space, window.overhang(space), strict=True)
    shape = (
        x.shape[0],
        *(before + size + dims.maximum(after, 0) for before, size, after in sides),
        x.shape[-1] + added_channels,
    )
    fill = fill or Formula.filled((), 0, x.dtype)
    padded = pad(s, x, (0, *window.before, 0), fill, s.allocate(x.dtype, shape))
    return padded, dataclasses.replace(window, before=(0,) * window.rank)


def _direct(
    s: Scheduler,
    x: Formula,
    window: Window,
    by_tap: Formula,
    groups: int,
    microkernel: Microkernel | None = None,
    fill: Formula | None = None,
) -> Formula:
    """A product whose rows are the output's pixels, with a tap for each position in the kernel.

    Taps outside `x` read `fill`. Without it, `x` holds its own padding.
    """
    batch, *space, _ = x.shape
    depth, outputs = by_tap.shape[-2:]
    steps, padded = x.strides[1:-1], is_padded(window, tuple(space)) if fill else [False] * window.rank
    leading = (batch, *window.output, groups)
    fields = zip(window.kernel, steps, window.dilations, space, padded, strict=True)
    taps = [
        TapAxis(n, step * dilation, dilation, size if pads else None)
        for n, step, dilation, size, pads in fields
    ]
    coordinates = [_first_taps(window, axis, (*leading, 1)) for axis in range(window.rank) if padded[axis]]
    microkernel = microkernel or Microkernel.on(s.target.machine, x.dtype, outputs // groups)
    run = x.shape[-1] if microkernel.converts_rows else depth
    while taps and taps[-1].limit is None and (taps[-1].taps == 1 or taps[-1].stride == run):
        run = run * taps.pop().taps
    assert microkernel.converts_rows or is_multiple(run, microkernel.elements)
    corner = x.load.offset - sum(before * step for before, step in zip(window.before, steps, strict=True))
    moves = [step * stride for step, stride in zip(steps, window.strides, strict=True)]
    left = x.restrided((*leading, run), lambda *_: (corner, (x.strides[0], *moves, depth, 1)))

    matrices = s.reshape(by_tap, (math.prod(window.kernel) * depth, groups, outputs // groups))
    panels = pack(s, matrices.transposed((1, 0, 2)), microkernel)
    per_pixel = panels.formula.viewed((1,) * (1 + window.rank) + panels.formula.shape)
    zeros = [row_of(s, fill, run)] if fill and coordinates else []
    result = s.allocate(microkernel.dtype, (*leading, outputs // groups))
    adds_nothing = fill is not None and fill.dtype.is_integer and bool(fill.array() == 0)
    s.launch(
        Product(panels.microkernel, dims.product(leading), tuple(taps), skips_padding=adds_nothing),
        [left, against(per_pixel, leading), *zeros, *coordinates],
        result,
    )
    return result.viewed((batch, *window.output, outputs))


def _first_taps(window: Window, axis: int, shape: Shape) -> Formula:
    """Where each output's window starts, along one axis of the input."""
    strides = with_item((0,) * len(shape), 1 + axis, window.strides[axis])
    return Formula(shape, Load(None, -window.before[axis], strides))
