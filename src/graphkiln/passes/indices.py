"""Integer tensors that count along their axes: gathers by them are slices, and comparisons may be known."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from graphkiln.ir import Array, Dim, DType, Node, Shape, Sizes, Value, dims
from graphkiln.ops import Builder, Gather, Iota, Reshape, Scatter, Slice, Transpose
from graphkiln.ops.indexing import OUT_OF_RANGE
from graphkiln.passes.engine import rewrite
from graphkiln.passes.matching import function_of, unbroadcast
from graphkiln.passes.views import axis_groups, reshaped

_MAX_DEPTH = 8
_LARGEST_CONSTANT = 2**31  # larger ones could make int64 arithmetic wrap


class Ramp(NamedTuple):
    """The element at a position is `start + sum(position * steps)`. An axis of size 1 has a step of 0."""

    start: Dim
    steps: Shape

    def times(self, factor: Dim) -> Ramp:
        return Ramp(self.start * factor, tuple(step * factor for step in self.steps))

    def plus(self, other: Ramp) -> Ramp:
        steps = tuple(a + b for a, b in zip(self.steps, other.steps, strict=True))
        return Ramp(self.start + other.start, steps)

    def lowest(self, shape: Shape) -> Dim:
        """For a tensor that is not empty."""
        return self.start + sum(dims.minimum(s, 0) * (n - 1) for s, n in zip(self.steps, shape, strict=True))


def as_ramp(value: Value, depth: int = _MAX_DEPTH) -> Ramp | None:
    op, function = value.producer.op, function_of(value)
    if value.data is not None and value.dtype.is_integer:
        return _constant_ramp(value.data)
    if value.dtype is not DType.INT64 or not depth:
        return None
    if isinstance(op, Iota):
        return Ramp(0, (1,))
    if isinstance(op, Sizes):
        return Ramp(op.values[0], (0,) * value.rank) if len(op.values) == 1 else None
    is_view = isinstance(op, Reshape | Slice | Transpose) or unbroadcast(value) is not value
    if not (is_view or function in ("add", "sub", "mul")):
        return None
    ramps = [ramp for operand in value.producer.inputs if (ramp := as_ramp(operand, depth - 1))]
    if len(ramps) < len(value.producer.inputs):
        return None
    if is_view:
        return _viewed(ramps[0], value.producer)
    a, b = ramps
    if function == "mul":
        return next((x.times(y.start) for x, y in ((a, b), (b, a)) if set(y.steps) <= {0}), None)
    return a.plus(b if function == "add" else b.times(-1))


def _constant_ramp(data: Array) -> Ramp | None:
    if not data.size or max(-int(data.min()), int(data.max())) > _LARGEST_CONSTANT:
        return None
    steps: list[Any] = []
    for axis, size in enumerate(data.shape):
        differences = np.diff(data.astype(np.int64, copy=False), axis=axis)
        steps.append(differences.item(0) if size > 1 else 0)
        if (differences != steps[-1]).any():
            return None
    return Ramp(int(data.flat[0]), tuple(steps))


def _viewed(ramp: Ramp, view: Node) -> Ramp | None:
    op, shape = view.op, view.output.shape
    if isinstance(op, Transpose):
        return Ramp(ramp.start, tuple(ramp.steps[axis] for axis in op.order))
    if isinstance(op, Slice):
        start = ramp.start + sum(step * skipped for step, skipped in zip(ramp.steps, op.starts, strict=True))
        fields = zip(ramp.steps, op.steps, shape, strict=True)
        return Ramp(start, tuple(0 if size == 1 else step * stride for step, stride, size in fields))
    if not isinstance(op, Reshape):
        return ramp
    if (groups := axis_groups(view.inputs[0].shape, shape)) is None:
        return None
    steps: list[Dim] = [0] * len(shape)
    for old, new in groups:
        if (step := _common_step(ramp, view.inputs[0].shape, old)) is None:
            return None
        for axis in reversed(new):
            steps[axis], step = step, step * shape[axis]
    return Ramp(ramp.start, tuple(steps))


def _common_step(ramp: Ramp, shape: Shape, axes: list[int]) -> Dim | None:
    """The step along these axes when they are merged into one, if it is even."""
    pairs = itertools.pairwise(axes)
    if any(ramp.steps[outer] != ramp.steps[inner] * shape[inner] for outer, inner in pairs):
        return None
    return ramp.steps[axes[-1]] if axes else 1


class _Run(NamedTuple):
    """Evenly spaced indices into one axis."""

    start: Dim
    step: int
    size: Dim
    varying: list[int]  # the axes of the index tensor that they count along
    reach: Dim  # the shortest axis that holds them all
    furthest: Dim  # the index that needs that length


def _as_run(index: Value, length: Dim) -> _Run | None:
    if (ramp := as_ramp(index)) is None:
        return None
    varying = [axis for axis, step in enumerate(ramp.steps) if step != 0]
    step = _common_step(ramp, index.shape, varying)
    if not isinstance(step, int):
        return None
    size = dims.product(index.shape[axis] for axis in varying)
    first, last = ramp.start, ramp.start + (size - 1) * step
    low, high = (first, last) if step > 0 else (last, first)
    if dims.known_le(0, low):
        start, reach, furthest = first, high + 1, high
    elif dims.known_le(high, -1):
        start, reach, furthest = first + length, -low, low
    else:
        return None
    if not dims.known_le(reach, length) and reach != index.tensor.size:
        reach *= dims.minimum(index.tensor.size, 1)  # no index is out of range if there is none
    if dims.known_le(length + 1, reach):
        return None  # an error, but only if a run gets here
    return _Run(start, step, size, varying, reach, furthest)


@rewrite(Gather)
def gather_as_slice(g: Builder, node: Node) -> Value | None:
    x, *indices = node.inputs
    runs = [run for run in map(_as_run, indices, x.shape[node.op.axis :]) if run]
    varying = [axis for run in runs for axis in run.varying]
    if len(runs) < len(indices) or varying != sorted(set(varying)):
        return None
    for axis, run in enumerate(runs, node.op.axis):
        g.require(run.reach, "<=", x.shape[axis], OUT_OF_RANGE, run.furthest, x.shape[axis])
    for axis, run in enumerate(runs, node.op.axis):
        x = g.narrow(x, axis, run.start, run.size, run.step)
    shape = list(node.output.shape)
    for axis in set(range(indices[0].rank)).difference(varying):
        shape[node.op.axis + axis] = 1
    return g.broadcast(reshaped(g, x, shape), node.output.shape)


@rewrite(Scatter)
def scatter_whole_rows(g: Builder, node: Node) -> Value | None:
    """ScatterElements indexes every axis, even where an index was only expanded to move whole rows."""
    x, updates, *others, last = node.inputs
    if not others or not last.rank:
        return None
    *rows, length = updates.shape[node.op.axis : node.op.axis + last.rank]
    counts_up = as_ramp(last) == Ramp(0, (*[0] * len(rows), int(length != 1)))
    if not counts_up or length != x.shape[node.op.axis + len(others)] or not dims.known_le(1, length):
        return None
    sources = [unbroadcast(index) for index in others]
    if any(source.shape[-1] != 1 for source in sources):
        return None
    first, *rest = (g.reshape(source, source.shape[:-1]) for source in sources)
    return g.emit(node.op, x, updates, g.broadcast(first, rows), *rest)


@rewrite("lt", "le")
def decide_comparison(g: Builder, node: Node) -> Value | None:
    """A mask such as `positions >= 0` hides nothing."""
    a, b = map(as_ramp, node.inputs)
    if a is None or b is None:
        return None
    margin, shape, needed = b.plus(a.times(-1)), node.output.shape, int(node.op.function == "lt")
    if dims.known_le(needed, margin.lowest(shape)):
        return g.full(shape, True, DType.BOOL)
    if dims.known_le(1 - needed, margin.times(-1).lowest(shape)):
        return g.full(shape, False, DType.BOOL)
    return None


RULES = (gather_as_slice, scatter_whole_rows, decide_comparison)
