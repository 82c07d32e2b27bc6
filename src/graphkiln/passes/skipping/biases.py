"""Follows a bias that is computed from queries and keys, as DeBERTa's is, back to their rows.

Such a bias keeps its padded shape. But attention reads only the corner of it that lies within each sequence,
so the rows that it comes from may be packed.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphkiln.ir import Node, Value, dims
from graphkiln.ops import Elementwise, Gather, MatMul, Reshape, Slice, Transpose
from graphkiln.ops.elementwise import Iota
from graphkiln.passes.matching import input_of
from graphkiln.passes.skipping.rows import Grid, Layout


@dataclass(frozen=True)
class Corner:
    """The elements whose places on these axes are all computed rows. Axis 0 goes through the sequences."""

    axes: frozenset[int]
    of_features: bool  # whether it lies before the product, among queries or keys


Want = Layout | Corner | None  # None is the whole


def corner_of(x: Value, axes: set[int], grid: Grid, of_features: bool = False) -> Want:
    axes = {axis for axis in axes if axis > 0 and x.shape[axis] == grid.length}
    if not axes or dims.exact_quotient(x.shape[0], grid.batch) is None:
        return None
    layout = grid.in_attention(min(axes))
    is_rows = of_features and len(axes) == 1 and grid.fits(x, layout)
    return layout if is_rows else Corner(frozenset(axes), of_features)


def operand_corners(node: Node, corner: Corner, grid: Grid) -> list[Want] | None:
    op, result, axes = node.op, node.output, set(corner.axes)
    of_features = corner.of_features or isinstance(op, MatMul)
    match op, node.inputs:
        case Elementwise(), operands:
            return [
                corner_of(x, axes, grid, of_features) if x.shape == result.shape else None for x in operands
            ]
        case Reshape(), (x,):  # an axis survives if it keeps its size and its stride
            strides = {dims.product(result.shape[axis + 1 :]) for axis in axes}
            axes = {axis for axis in range(x.rank) if dims.product(x.shape[axis + 1 :]) in strides}
        case Transpose(), (x,) if op.order[0] == 0:
            axes = {op.order[axis] for axis in axes}
        case MatMul(), (x, _) if x.shape[:-1] == result.shape[:-1]:
            axes -= {result.rank - 1}
        case Gather(axis=0), (x, *indices) if x.rank == len(indices) == result.rank:
            kept = {axis for axis, index in enumerate(indices) if _counts_along(index, axis, x)}
            axes &= kept if 0 in kept else set()
        case Slice(), (x,) if x.shape[0] == result.shape[0] and {*zip(op.starts, op.steps, strict=True)} == {
            (0, 1)
        }:
            axes |= {axis for axis, size in enumerate(op.shape) if size == 1}  # `Plan` asks for first rows
        case _:
            return None
    return [corner_of(x, axes, grid, of_features), *[None] * (len(node.inputs) - 1)]


def _counts_along(index: Value, axis: int, table: Value) -> bool:
    """Whether it leaves every element of the table where it is on that axis."""
    size = table.shape[axis]
    if not index.shape[axis] == index.tensor.size == size:
        return False
    if index.data is not None:
        return np.array_equal(index.data.ravel(), np.arange(index.data.size))
    return isinstance((input_of(index, Reshape) or index).producer.op, Iota)
