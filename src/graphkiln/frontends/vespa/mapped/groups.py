"""Reduces mapped dimensions, by combining the rows that have the same address without them."""

from __future__ import annotations

import numpy as np

from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.mapped.joins import Groups, grouped, listed
from graphkiln.frontends.vespa.mapped.rows import Rows, rows_of, run_lengths
from graphkiln.frontends.vespa.named import Named, Sizes, arranged
from graphkiln.ir import DType, Value, dims
from graphkiln.ops import Builder, Cast, MatMul
from graphkiln.ops.bits import UnpackBits
from graphkiln.ops.reductions import Combiner
from graphkiln.ops.segments import SegmentBestProduct, SegmentReduce, SegmentSort


def combined(g: Builder, x: Named, combiner: Combiner, type: Type, *, averages: bool = False) -> Named:
    """Over the mapped dimensions that `type` lacks. Where none is left, having no cells gives zeros."""
    dtype = x.type.dtype.wide if combiner in ("max", "min") else type.dtype
    x = Named(g.cast(x.value, dtype if dtype.is_float else DType.FLOAT32), x.axes)
    for rows in rows_of(x):
        if type.mapped and rows.labels.keys() <= set(type.mapped):
            continue
        others = {axis: size for axis, size in x.sizes.items() if axis is not rows}
        groups, sizes = _groups_left(g, rows, type)
        if sizes:
            value = _by_segment(g, arranged(g, x, [rows, *others]), combiner, groups)
        else:  # the plain reduction shares one long segment among the threads
            total = g.reduce(combiner, arranged(g, x, [rows, *others]), [0])
            value = g.where(g.constant(rows.size) > 0, total, 0)
        if averages:
            counts = g.cast(g.apply("max", run_lengths(groups.offsets), 1), value.dtype)
            value = value / g.reshape(counts, (value.shape[0], *[1] * len(others)))
        x = Named(g.reshape(value, [*sizes.values(), *others.values()]), (*sizes, *others))
    return Named(x.value, x.axes, type)


def _groups_left(g: Builder, rows: Rows, type: Type) -> tuple[Groups, Sizes]:
    """The groups of rows that become one block each, and the axes that those blocks lie along."""
    if not type.mapped:
        return Groups(rows, None, rows.offsets), rows.outer
    groups = grouped(g, rows, type.mapped)
    return groups, {groups.rows: groups.rows.size}


def _by_segment(g: Builder, x: Value, combiner: Combiner, groups: Groups) -> Value:
    def in_order(rows: Value) -> Value:
        return rows if groups.order is None else g.gather(rows, 0, groups.order)

    if combiner in ("max", "min") and isinstance(x.producer.op, MatMul) and x.rank == 2:
        (left, right), bits = x.producer.inputs, None
        narrow = left.producer.inputs[0] if isinstance(left.producer.op, Cast) else left
        if isinstance(narrow.producer.op, UnpackBits):
            left, bits = narrow.producer.inputs[0], narrow.producer.op.order
        return g.emit(SegmentBestProduct(combiner, bits), in_order(left), right, groups.offsets)
    return g.emit(SegmentReduce(combiner), in_order(x), groups.offsets)


def median(g: Builder, x: Named, type: Type) -> Named:
    """Over all the dimensions that `type` lacks, mapped or not."""
    x, rows = listed(g, x)
    groups, sizes = _groups_left(g, rows, type)
    staying: Sizes = {axis: size for axis, size in x.sizes.items() if axis in type.names}
    going = {axis: size for axis, size in x.sizes.items() if axis is not rows and axis not in staying}
    count, width = dims.product(staying.values()), dims.product(going.values())
    cells = g.reshape(g.cast(arranged(g, x, [*staying, rows, *going]), type.dtype), (count, rows.size, width))
    cells = g.flatten(cells if groups.order is None else g.gather(cells, 1, groups.order))

    # A segment for each cell of the result, and a zero for the empty ones to read.
    starts = g.narrow(groups.offsets, 0, 0, dims.product(sizes.values()))
    starts = g.flatten((g.iota(count)[:, None] * rows.size + starts) * width)
    offsets = g.concat([starts, g.constant([cells.shape[0]])], 0)
    ordered = g.gather(cells, 0, g.emit(SegmentSort(), cells, offsets))
    ordered, lengths = g.concat([ordered, g.constant(np.zeros(1), type.dtype)], 0), run_lengths(offsets)
    low, high, last = (
        g.gather(ordered, 0, g.where(lengths > 0, starts + place, cells.shape[0]))
        for place in ((lengths - 1) / 2, lengths / 2, lengths - 1)
    )
    middle = g.where(g.apply("isnan", last), last, low / 2 + high / 2)  # any NaN sorts last
    return Named(g.reshape(middle, [*staying.values(), *sizes.values()]), (*staying, *sizes), type)
