"""Convolution and pooling, as products or reductions over a view of all windows, with channels last."""

from __future__ import annotations

from graphkiln.ir import Dim, Node, Shape, dims
from graphkiln.ops import Conv, Pool, Window
from graphkiln.schedule.expressions import Load
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.strides import nominal
from graphkiln.targets.gpu.kernels.product import Product, are_bytes
from graphkiln.targets.gpu.kernels.rows import Reduction
from graphkiln.targets.gpu.policy import lowers

_FEW_CHANNELS = 8  # below this, making them neighbours in memory does not repay the copy


def _windows(x: Formula, window: Window) -> tuple[list[Formula], list[Dim]]:
    """A view `[batch, *output, channels, *kernel]`, and the padded axes' positions; then their sizes."""
    batch, channels, *space = x.shape
    shape = (batch, *window.output, channels, *window.kernel)

    def slide(offset: Dim, strides: Shape) -> tuple[Dim, list[Dim]]:
        before, steps, taps = (
            [stride * factor for stride, factor in zip(strides[2:], factors, strict=True)]
            for factors in (window.before, window.strides, window.dilations)
        )
        return offset - sum(before), [strides[0], *steps, strides[1], *taps]

    views, limits = [x.restrided(shape, slide)], []
    for axis, (before, after) in enumerate(zip(window.before, window.overhang(tuple(space)), strict=True), 2):
        if not (dims.known_le(before, 0) and dims.known_le(after, 0)):
            position = Load(None, 0, tuple(int(other == axis) for other in range(x.rank)))
            views.append(Formula(x.shape, position).restrided(shape, slide))
            limits.append(x.shape[axis])
    return views, limits


def _allocate(s: Scheduler, node: Node) -> tuple[Formula, Formula]:
    """The result with its channels last, and as the graph sees it."""
    batch, channels, *space = node.output.shape
    result = s.allocate(node.output.dtype, (batch, *space, channels))
    return result, result.transposed((0, result.rank - 1, *range(1, result.rank - 1)))


@lowers(Pool)
def _lower_pool(s: Scheduler, node: Node) -> Formula:
    views, limits = _windows(s.store(node.inputs[0]), node.op.window)
    result, output = _allocate(s, node)
    s.launch(Reduction(range(result.rank, views[0].rank), limits, node.op.combine), views, result)
    return output


@lowers(Conv)
def _lower_conv(s: Scheduler, node: Node) -> Formula:
    (x, weights), window, groups = node.inputs, node.op.window, node.op.groups
    outputs, depth = weights.shape[:2]
    if depth == 0:
        return Formula.filled(node.output.shape, 0, node.output.dtype)
    source = s.store(x) if nominal(x.shape[1]) < _FEW_CHANNELS else s.contiguous(x, 1)
    views, limits = _windows(source, window)
    order = [weights.rank - 1, *range(weights.rank - 1)] if are_bytes(x.dtype, weights.dtype) else None
    by_tap = s.copy(s[weights].transposed([*range(2, weights.rank), 1, 0]), order)
    *tap_strides, depth_stride, output_stride = by_tap.strides
    result, output = _allocate(s, node)
    pixels, channel_axis = result.shape[:-1], result.rank - 1
    shared = (0,) * len(pixels)

    if depth == 1 and outputs == groups:
        taps = by_tap.restrided(views[0].shape, lambda at, _: (at, (*shared, output_stride, *tap_strides)))
        terms = apply("mul", *(operand.cast(result.dtype.wide) for operand in (views[0], taps)))
        s.launch(Reduction(range(result.rank, terms.rank), limits, "add"), [terms, *views[1:]], result)
        return output

    width = outputs // groups
    space = (*pixels, groups, width, *window.kernel, depth)

    def grouped(offset: Dim, strides: Shape) -> tuple[Dim, Shape]:
        channel = strides[channel_axis]
        return offset, (*strides[:channel_axis], channel * depth, 0, *strides[channel_axis + 1 :], channel)

    left, *positions = (view.restrided(space, grouped) for view in views)
    steps = (*shared, output_stride * width, output_stride, *tap_strides, depth_stride)
    right = by_tap.restrided(space, lambda at, _: (at, steps))
    s.launch(
        Product(result.dtype.wide, limits), [left, right, *positions], result.viewed((*pixels, groups, width))
    )
    return output
