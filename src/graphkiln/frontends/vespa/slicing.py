"""Slices. Inside a generated tensor their indices vary along hidden axes, and they are views or gathers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

import numpy as np

from graphkiln.frontends.vespa.named import Axis, Named, arranged, common_sizes, index_along
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder, Iota


def peek(g: Builder, x: Named, address: Mapping[str, Named]) -> Named:
    """Indices are truncated, and one that is out of range gives zeros."""
    type, sizes = x.type.without(list(address)), x.type.sizes
    gathered: dict[Axis, Named] = {}
    conditions = []
    for name, index in address.items():
        if condition := in_range(g, index, sizes[name]):
            conditions.append(condition)
            index = Named(g.where(condition.value, g.cast(index.value, DType.FLOAT64), 0), index.axes)
        if name in x.axes:
            if view := _view(g, x, name, index):
                x = view
            else:
                gathered[name] = index
    if gathered:
        x = gather(g, x, gathered)
    if conditions:
        axes = tuple(common_sizes([x, *conditions]))
        inside = reduce(Value.__and__, (arranged(g, condition, axes) for condition in conditions))
        x = Named(g.where(inside, arranged(g, x, axes), 0), axes)
    return Named(x.value, x.axes, type)


def in_range(g: Builder, index: Named, size: int) -> Named | None:
    """Whether the index is, or None if it is known to be."""
    if _is_inside(index.value, size):
        return None
    position = g.cast(index.value, DType.FLOAT64)
    return Named((position > -1) & (position < size), index.axes)


def _is_inside(index: Value, size: int) -> bool:
    if isinstance(op := index.producer.op, Iota):
        return isinstance(op.size, int) and op.size <= size
    return index.data is not None and bool(np.all((index.data > -1) & (index.data.astype(float) < size)))


def _view(g: Builder, x: Named, name: str, index: Named) -> Named | None:
    """The slice, if the index is fixed, or moves by a fixed step along one axis that `x` lacks."""
    axis, data = x.axes.index(name), index.value.data
    if len(index.axes) > 1 or not set(index.axes).isdisjoint(x.axes):
        return None
    if isinstance(index.value.producer.op, Iota):
        start, step = 0, 1
    elif data is None:
        return None
    elif not index.axes:
        return Named(x.value[(*[slice(None)] * axis, int(data))], x.axes[:axis] + x.axes[axis + 1 :])
    else:
        steps = np.unique(np.diff(data.astype(np.int64))).tolist()
        if len(steps) > 1 or steps == [0]:
            return None
        start, step = int(data[0]), steps[0]
    value = g.narrow(x.value, axis, start, index.value.shape[0], step)
    return Named(value, x.axes).relabelled({name: index.axes[0]}, x.type)


def gather(g: Builder, x: Named, address: Mapping[Axis, Named]) -> Named:
    varying = common_sizes(list(address.values()))
    # Along a hidden axis that `x` has too, each position reads its own part of `x`.
    own = {axis: index_along(g, axis, size) for axis, size in varying.items() if axis in x.axes}
    indices = own | dict(address)
    read = [axis for axis in x.axes if axis in indices]
    before = x.axes[: x.axes.index(read[0])]
    after = [axis for axis in x.axes if axis not in (*before, *read)]
    positions = (g.cast(arranged(g, indices[axis], varying), DType.INT64) for axis in read)
    value = g.gather(arranged(g, x, [*before, *read, *after]), len(before), *positions)
    return Named(value, (*before, *varying, *after))
