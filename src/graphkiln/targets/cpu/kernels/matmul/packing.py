"""Lays out the right operand of a product as panels: at compile time, if it is a constant."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Array, Dim, DType, dims
from graphkiln.ops.shape_rules import concrete, with_item
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.lowerings import pad
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.support.arrays import Deferred
from graphkiln.targets.cpu.isa.microkernel import Microkernel, Operands
from graphkiln.targets.cpu.isa.microkernels import cheapest
from graphkiln.targets.cpu.kernels.writer import is_multiple

_LEAST_DEFERRED_BYTES = 1 << 18  # a second copy of less takes no memory to speak of
_BYTES_PACKED_AT_ONCE = 1 << 20  # they stay in cache until they are written


class Panels(NamedTuple):
    formula: Formula  # [..., panels, depth, width], with zeros past the last column
    microkernel: Microkernel


def pack(s: Scheduler, matrix: Formula, microkernel: Microkernel) -> Panels:
    """The depth is whole steps of the microkernel."""
    if (array := matrix.array()) is None:
        joined = microkernel.joined(matrix.cast(microkernel.dtype))
        return Panels(_packed_at_run_time(s, joined, microkernel.width), microkernel)
    if (key := (pack, matrix, microkernel)) not in s.memo:
        s.memo[key] = packed_weights(
            array, microkernel.packed, microkernel, microkernel.width, array.ndim - 2
        )
    return Panels(s.memo[key], replace(microkernel, panel_dtype=s.memo[key].dtype))


def packed_weights(
    weights: Array, packed: Callable[[Array], Array], method: Hashable, width: int, axis: int = 0
) -> Formula:
    """`packed(weights)`, which keeps the axes before `axis`, and there has a panel for each `width` columns.

    One large matrix is packed only when it is written out, a few panels at a time.
    """
    columns = weights.shape[-1]
    if weights.nbytes < _LEAST_DEFERRED_BYTES or columns <= width or math.prod(weights.shape[:axis]) > 1:
        return _constant(packed(weights))
    step = max(_BYTES_PACKED_AT_ONCE * columns // weights.nbytes // width, 1) * width

    def parts() -> Iterator[Array]:
        return (packed(weights[..., start : start + step]) for start in range(0, columns, step))

    first = packed(weights[..., :width])
    shape = concrete(with_item(first.shape, axis, -(-columns // width)))
    return _constant(Deferred(shape, first.dtype, parts, weights, method))


def _constant(contents: Array | Deferred) -> Formula:
    return Formula.of(Buffer(DType.of(contents.dtype), contents.shape, contents))


def microkernel_for(
    s: Scheduler,
    left: DType,
    right: Formula,
    rows: Dim,
    columns: Dim | None = None,
    *,
    may_round: bool = True,
) -> Microkernel:
    """`right` is `[..., depth, columns]`. `columns` is given if they are multiplied in groups."""
    target, columns = s.target, right.shape[-1] if columns is None else columns
    operands = Operands(left, right, columns, rows, target.is_fast and may_round, target.winograd)
    if (key := (microkernel_for, operands)) not in s.memo:
        s.memo[key] = cheapest(target.machine, operands) or Microkernel.on(target.machine, left, columns)
    return s.memo[key]


def lengthened(s: Scheduler, x: Formula, axis: int, step: int) -> Formula:
    """With zeros added to an axis, up to a multiple of `step`."""
    axis %= x.rank
    if is_multiple(x.shape[axis], step):
        return x
    shape = with_item(x.shape, axis, dims.ceil_div(x.shape[axis], step) * step)
    if (array := x.array()) is not None:
        return Formula.constant(np.pad(array, [(0, n) for n in np.subtract(concrete(shape), array.shape)]))
    return pad(s, x, (0,) * x.rank, Formula.filled((), 0, x.dtype), s.allocate(x.dtype, shape))


def _packed_at_run_time(s: Scheduler, matrix: Formula, width: int) -> Formula:
    *batch, depth, columns = matrix.shape
    whole, rest, axis = columns // width, columns % width, len(batch)
    panels = s.allocate(matrix.dtype, (*batch, dims.ceil_div(columns, width), depth, width))

    def write(first: Dim, count: Dim, used: Dim) -> Formula:
        """Fill the first `used` columns of `count` panels, and give those panels."""
        source = matrix.restrided(
            (*batch, count, depth, used),
            lambda at, strides: (
                at + first * width * strides[-1],
                (*strides[:axis], width * strides[-1], *strides[axis:]),
            ),
        )
        destination = panels.narrowed(axis, first, count)
        s.write(source, destination.narrowed(axis + 2, 0, used))
        return destination

    write(0, whole, width)
    if rest != 0:
        padding = write(whole, panels.shape[axis] - whole, rest).narrowed(axis + 2, rest, width - rest)
        s.write(Formula.filled(padding.shape, 0, matrix.dtype), padding)
    return panels
