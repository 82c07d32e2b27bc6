"""Follows the rows of a batch, one for each position of each sequence, from a result to its operands."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from graphkiln.ir import Dim, Node, Op, Shape, TensorType, Value, dims
from graphkiln.ops import (
    Attention,
    Broadcast,
    Builder,
    Cast,
    Concat,
    Cumulative,
    Elementwise,
    Gather,
    MatMul,
    Normalize,
    Reduce,
    Reshape,
    Slice,
    Softmax,
    Transpose,
)
from graphkiln.ops.quantisation import Dequantize, DequantizingMatMul, Rescale
from graphkiln.passes.views import reshaped


class Layout(NamedTuple):
    """The axes of a tensor's rows. With no `batch`, `position` runs through one sequence after another."""

    position: int
    batch: int | None = None

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.position,) if self.batch is None else (self.batch, self.position)

    def shifted(self, by: int) -> Layout:
        return Layout(self.position + by, None if self.batch is None else self.batch + by)

    def packed(self, shape: Shape, rows: Dim) -> Shape:
        """`shape` with one sequence of that many rows."""
        return tuple(
            rows if at == self.position else 1 if at == self.batch else n for at, n in enumerate(shape)
        )


Layouts = list[Layout | None]  # for each operand of a node; None for one that is needed whole


class Grid(NamedTuple):
    """The size of a padded batch. A batch that is always of one sequence has no axis of its own."""

    batch: Dim
    length: Dim

    @staticmethod
    def of(attention: Node) -> Grid:
        scores = attention.op.adjust.inputs[0]
        return Grid(scores.shape[0] if scores.rank > 2 else 1, scores.shape[-1])

    def in_attention(self, axis: int) -> Layout:
        return Layout(axis, None if self.batch == 1 else 0)

    def sizes(self, layout: Layout) -> Shape:
        return (self.batch * self.length,) if layout.batch is None else (self.batch, self.length)

    def fits(self, x: Value, layout: Layout) -> bool:
        return tuple(x.shape[axis] for axis in layout.axes) == self.sizes(layout)

    def layouts_of(self, x: Value) -> Iterator[Layout]:
        """Those that its sizes allow, the most usual first."""
        for position in range(x.rank):
            for batch in [None, *(axis for axis in range(x.rank) if axis != position and self.batch != 1)]:
                if self.fits(x, layout := Layout(position, batch)):
                    yield layout

    def to_front(self, g: Builder, x: Value, layout: Layout) -> Value:
        """As `[batch, positions, the other axes]`. Where `x` broadcasts, the size is 1."""
        x = g.transpose(x, _rows_first(x.rank, layout))
        if layout.batch is None:
            x = reshaped(g, x, (*((1, 1) if x.shape[0] == 1 else self), *x.shape[1:]))
        return x

    def any_in_row(self, g: Builder, flags: Value, layout: Layout) -> Value:
        front = self.to_front(g, flags, layout)
        return reshaped(g, g.reduce("max", front, range(2, front.rank)), front.shape[:2])


def from_front(g: Builder, x: Value, layout: Layout) -> Value:
    """Undoes `Grid.to_front`."""
    if layout.batch is None:
        x = reshaped(g, x, (x.shape[0] * x.shape[1], *x.shape[2:]))
    return g.transpose(x, map(_rows_first(x.rank, layout).index, range(x.rank)))


def _rows_first(rank: int, layout: Layout) -> list[int]:
    return [*layout.axes, *(axis for axis in range(rank) if axis not in layout.axes)]


def packed_op(op: Op, layout: Layout, rows: Dim) -> Op:
    """The same operator for packed rows. Only those that spell out their result's shape differ."""
    if isinstance(op, Reshape | Broadcast | Slice):
        return dataclasses.replace(op, shape=layout.packed(op.shape, rows))
    return op


def operand_layouts(node: Node, layout: Layout, grid: Grid) -> Layouts | None:
    """Where the operands have the rows of the result. None unless each row comes from that row alone.

    An attention counts, although it mixes the rows of a sequence: its mask says which.
    """
    op, axes, rank = node.op, set(layout.axes), node.output.rank

    def follow(x: Value, at: Layout = layout) -> Layout | None:
        return None if all(x.shape[axis] == 1 for axis in at.axes) else at

    alike = [follow(x) for x in node.inputs if isinstance(x.type, TensorType) and x.rank == rank]
    match op:
        case Elementwise() | Cast() | Rescale() | Dequantize(block=1):
            return alike
        case Normalize() | Reduce() if axes.isdisjoint(op.axes):
            return alike
        case Softmax() | Cumulative() | Concat() if op.axis not in axes:
            return alike
        case Broadcast() if all(node.inputs[0].shape[axis] in (1, op.shape[axis]) for axis in axes):
            return alike
        case Slice() if grid.fits(node.inputs[0], layout):
            return alike if all((op.starts[axis], op.steps[axis]) == (0, 1) for axis in axes) else None
        case Transpose():
            return [
                Layout(op.order[layout.position], None if layout.batch is None else op.order[layout.batch])
            ]
        case Reshape():
            found = _before_reshape(node.inputs[0].shape, op.shape, layout, grid)
            return [found] if found else None
        case MatMul() | DequantizingMatMul() if rank - 1 not in axes and grid.fits(node.inputs[0], layout):
            weights = node.inputs[1]
            if all(size == 1 for axis, size in enumerate(weights.shape[:-2]) if axis in axes):
                return [layout, *[None] * (len(node.inputs) - 1)]
        case Gather():
            _, *indices = node.inputs
            if all(0 <= axis - op.axis < indices[0].rank for axis in axes):
                return [None, *(follow(index, layout.shifted(-op.axis)) for index in indices)]
        case Attention() if Grid.of(node) == grid and layout == grid.in_attention(rank - 2):
            if all(grid.fits(x, layout) for x in node.inputs[:3]):
                return [layout, layout, layout, *[None] * (len(node.inputs) - 3)]
    return None


def _before_reshape(before: Shape, after: Shape, layout: Layout, grid: Grid) -> Layout | None:
    """An axis survives a reshape if one of its size has as many elements in front of it."""
    axes = {(dims.product(before[:axis]), size): axis for axis, size in enumerate(before)}
    ahead_of_batch = dims.product(after[: layout.axes[0]])
    ahead_of_position = ahead_of_batch * grid.batch
    if layout.batch is not None:
        ahead_of_position = dims.product(after[: layout.position])
    merged = axes.get((ahead_of_batch, grid.batch * grid.length))
    if merged is not None and ahead_of_position == ahead_of_batch * grid.batch:
        return Layout(merged)
    batch, position = axes.get((ahead_of_batch, grid.batch)), axes.get((ahead_of_position, grid.length))
    return None if batch is None or position is None else Layout(position, batch)
