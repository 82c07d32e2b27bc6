"""The operators whose whole result depends on only some rows of an operand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from graphkiln.ir import DType, Node, Value, dims
from graphkiln.ops import Builder, Gather, MatMul, Slice
from graphkiln.passes.matching import either_order, operands_of
from graphkiln.passes.skipping.masks import Dependence
from graphkiln.passes.skipping.rows import Grid, Layout
from graphkiln.passes.views import reshaped


class Need(NamedTuple):
    """Some rows that must be computed. `rows(g, *operands)` broadcasts to `[batch, positions]`."""

    rows: Callable[..., Value]
    operands: Sequence[Value] = ()


class Reader(NamedTuple):
    source: Value
    layout: Layout
    need: Need


def as_reader(node: Node, grid: Grid, dependence: Dependence) -> Reader | None:
    for find in (_slices, _gathers, _weighings, _weighted_sums):
        for reader in find(node, grid):
            can_be_packed = reader.source in dependence.on_attention and node.inputs.count(reader.source) == 1
            if can_be_packed and dependence.on_attention.isdisjoint(reader.need.operands):
                return reader
    return None


def _slices(node: Node, grid: Grid) -> Iterator[Reader]:
    """A few positions of every sequence, such as a classifier's first."""
    op = node.op
    for layout in grid.layouts_of(node.inputs[0]) if isinstance(op, Slice) else ():
        start, step, size = (part[layout.position] for part in (op.starts, op.steps, op.shape))
        is_by_position = layout.batch is not None or grid.batch == 1
        is_few = (
            size != grid.length
            and dims.bounds(size)[1] < dims.bounds(grid.length)[1]
            and not dims.is_late(size)
        )
        if is_by_position and is_few and step == 1 and not dims.is_late(start):
            yield Reader(node.inputs[0], layout, rows_between(start, start + size, grid))


def rows_between(start: dims.Dim, stop: dims.Dim, grid: Grid) -> Need:
    def rows(g: Builder) -> Value:
        positions = g.positions(grid, 1)
        return (positions >= start) & (positions < stop)

    return Need(rows)


def _gathers(node: Node, grid: Grid) -> Iterator[Reader]:
    """Positions that are data, such as each sequence's last."""
    for layout in grid.layouts_of(node.inputs[0]) if isinstance(node.op, Gather) else ():
        indices = dict(enumerate(node.inputs[1:], node.op.axis))
        if layout.position not in indices:
            continue

        def rows(g: Builder, *chosen: Value, layout: Layout = layout) -> Value:
            marks = g.full(grid.sizes(layout)[-len(chosen) :], False, DType.BOOL)
            marked = g.full(g.broadcast_shape(*(index.shape for index in chosen)), True, DType.BOOL)
            marks = g.scatter(marks, 0, chosen, marked)
            return reshaped(g, marks, grid if len(chosen) == len(layout.axes) else (1, grid.length))

        yield Reader(node.inputs[0], layout, Need(rows, [indices[at] for at in layout.axes if at in indices]))


def _weighings(node: Node, grid: Grid) -> Iterator[Reader]:
    """A row that is multiplied by 0, or that a choice passes over, as before pooling."""
    if len(node.outputs) != 1:
        return
    pairs = [(x, weights, False) for x, weights in either_order(operands_of(node.output, "mul"))]
    if choice := operands_of(node.output, "select"):
        pairs = [(choice[1], choice[0], False), (choice[2], choice[0], True)]
    for x, weights, is_inverted in pairs:
        for layout in grid.layouts_of(weights):
            if grid.fits(x, layout) and weights.tensor.size == grid.batch * grid.length:
                yield Reader(x, layout, _where_nonzero(weights, layout, grid, is_inverted))


def _weighted_sums(node: Node, grid: Grid) -> Iterator[Reader]:
    """Pooling as `mask @ x`, or its transpose."""
    if isinstance(node.op, MatMul):
        last = node.output.rank - 1
        for (weights, x), summed, other in (node.inputs, last - 1, last), (node.inputs[::-1], last, last - 1):
            for layout in grid.layouts_of(x):
                across = layout._replace(position=other)
                is_summed = layout.position == summed and layout.batch != other
                if is_summed and weights.shape[summed] == 1 and grid.fits(weights, across):
                    yield Reader(x, layout, _where_nonzero(weights, across, grid, False))


def _where_nonzero(weights: Value, layout: Layout, grid: Grid, is_inverted: bool) -> Need:
    def rows(g: Builder, copy: Value) -> Value:
        flags = g.cast(copy, DType.BOOL)
        return grid.any_in_row(g, ~flags if is_inverted else flags, layout)

    return Need(rows, [weights])


def bad_indices(index: Value, size: dims.Dim, layout: Layout, grid: Grid) -> Need:
    """A row whose index is out of range is computed, so that it is reported even if it is padding."""

    def rows(g: Builder, copy: Value) -> Value:
        wide = g.cast(copy, DType.INT64)
        return grid.any_in_row(g, (wide < -size) | (wide >= size), layout)

    return Need(rows, [index])
