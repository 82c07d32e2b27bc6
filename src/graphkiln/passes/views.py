"""Chains of reshapes, transposes, slices and broadcasts.

Where they commute, they settle in one order: splits of axes, then transposes, then broadcasts.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from graphkiln.ir import Dim, Node, Shape, Value, dims
from graphkiln.ops import Broadcast, Builder, Cast, Elementwise, Reshape, Slice, Transpose, View
from graphkiln.passes.engine import rewrite
from graphkiln.passes.matching import input_of, unbroadcast, uniform


def reshaped(g: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """For a shape that the graph's checks already hold to the size of `x`."""
    return x if x.shape == tuple(shape) else g.emit(Reshape(tuple(shape)), x)


def axis_groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]] | None:
    """The runs of axes that a reshape turns into each other. Axes of size 1 are in none."""
    if 0 in before:
        return None
    old, new = ([axis for axis, dim in enumerate(shape) if dim != 1] for shape in (before, after))
    # A run ends wherever the leading axes of both shapes hold the same number of elements.
    old_sizes = itertools.accumulate((before[axis] for axis in old), operator.mul)
    new_sizes = itertools.accumulate((after[axis] for axis in new), operator.mul)
    new_counts = {size: count for count, size in enumerate(new_sizes, 1)}
    cuts = [(0, 0), *((n, new_counts[size]) for n, size in enumerate(old_sizes, 1) if size in new_counts)]
    if cuts[-1] != (len(old), len(new)):
        return None
    return [(old[a:b], new[c:d]) for (a, c), (b, d) in itertools.pairwise(cuts)]


@rewrite(Reshape)
def merge_reshapes(g: Builder, outer: Node) -> Value | None:
    source = input_of(outer.inputs[0], Reshape)
    return source and reshaped(g, source, outer.op.shape)


@rewrite(Transpose)
def merge_transposes(g: Builder, outer: Node) -> Value | None:
    inner = outer.inputs[0].producer
    if not isinstance(inner.op, Transpose):
        return None
    return g.transpose(inner.inputs[0], [inner.op.order[axis] for axis in outer.op.order])


@rewrite(Slice)
def merge_slices(g: Builder, outer: Node) -> Value | None:
    inner = outer.inputs[0].producer
    if not isinstance(inner.op, Slice):
        return None
    starts = (
        a + b * step for a, b, step in zip(inner.op.starts, outer.op.starts, inner.op.steps, strict=True)
    )
    steps = (a * b for a, b in zip(inner.op.steps, outer.op.steps, strict=True))
    steps_taken = (1 if size in (0, 1) else step for step, size in zip(steps, outer.op.shape, strict=True))
    return g.strided(inner.inputs[0], starts, steps_taken, outer.op.shape)


@rewrite(Transpose)
def transpose_as_reshape(g: Builder, node: Node) -> Value | None:
    """Where only axes of size 1 move."""
    (x,) = node.inputs
    order = [axis for axis in node.op.order if x.shape[axis] != 1]
    return reshaped(g, x, node.output.shape) if order == sorted(order) else None


@rewrite(Reshape)
def split_before_transposing(g: Builder, node: Node) -> Value | None:
    """This brings together the reshapes on either side of a transpose, and then the transposes."""
    inner, shape = node.inputs[0].producer, node.op.shape
    groups = axis_groups(inner.output.shape, shape) if isinstance(inner.op, Transpose) else None
    if groups is None or any(len(old) > 1 for old, _ in groups):
        return None
    moved = [axis for _, new in sorted(groups, key=lambda group: inner.op.order[group[0][0]]) for axis in new]
    remaining = iter(moved)
    layout = [axis if dim == 1 else next(remaining) for axis, dim in enumerate(shape)]
    split = reshaped(g, inner.inputs[0], [shape[axis] for axis in layout])
    return g.transpose(split, map(layout.index, range(len(shape))))


@rewrite(View)
def broadcast_last(g: Builder, node: Node) -> Value | None:
    (x,), op, shape = node.inputs, node.op, node.output.shape
    small = unbroadcast(x)
    if small is x:
        return None
    if isinstance(op, Transpose):
        small = g.transpose(small, op.order)
    elif isinstance(op, Slice):
        for axis in range(small.rank):
            if small.shape[axis] != 1:
                small = g.narrow(small, axis, op.starts[axis], shape[axis], op.steps[axis])
    elif isinstance(op, Reshape):
        if (small_shape := _reshape_under_broadcast(small.shape, x.shape, shape)) is None:
            return None
        small = reshaped(g, small, small_shape)
    return small if small.shape == shape else g.emit(Broadcast(shape), small)


def reshape_operand(g: Builder, x: Value, before: Shape, after: Shape) -> Value:
    """`x`, which broadcasts to `before`, in the smallest form that does the same for its reshape `after`."""
    if before == after:
        return x
    shape = _reshape_under_broadcast(x.shape, before, after)
    return reshaped(g, g.broadcast(x, before), after) if shape is None else reshaped(g, x, shape)


def _reshape_under_broadcast(small: Shape, before: Shape, after: Shape) -> Shape | None:
    """None if an axis that repeats is merged with one that does not."""
    if dims.product(small) == 1:
        return (1,) * len(after)
    if (groups := axis_groups(before, after)) is None:
        return None
    repeating: set[int] = set()
    for old, new in groups:
        if len({small[axis] == 1 for axis in old}) > 1:
            return None
        repeating.update(new if small[old[0]] == 1 else ())
    return tuple(1 if axis in repeating else dim for axis, dim in enumerate(after))


@rewrite(Elementwise, Cast)
def compute_before_broadcasting(g: Builder, node: Node) -> Value | None:
    """Keeps masks small. A constant that holds one number counts as a broadcast."""
    operands = tuple(_smallest(g, operand) for operand in node.inputs)
    if operands == node.inputs:
        return None
    return g.broadcast(g.emit(node.op, *operands), node.output.shape)


def _smallest(g: Builder, x: Value) -> Value:
    if x.data is not None and x.data.size > 1 and uniform(x) is not None:
        return g.constant(x.data[(slice(1),) * x.rank].copy(), x.dtype)
    return unbroadcast(x)


RULES = (
    merge_reshapes,
    merge_transposes,
    merge_slices,
    broadcast_last,
    transpose_as_reshape,
    split_before_transposing,
    compute_before_broadcasting,
)
