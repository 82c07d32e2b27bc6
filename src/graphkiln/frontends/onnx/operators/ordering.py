"""Operators that find the largest or smallest elements."""

from __future__ import annotations

from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import one_size
from graphkiln.ir import Value
from graphkiln.ops import Builder, Sort
from graphkiln.ops.reductions import Combiner
from graphkiln.ops.shape_rules import normal_axis


def is_extreme(g: Builder, x: Value, extreme: Value) -> Value:
    """Where `x` holds its maximum or minimum, which is NaN if any element is."""
    equal = g.apply("eq", x, extreme)
    return equal | g.apply("isnan", x) if x.dtype.is_float else equal


def position_of(g: Builder, combine: Combiner, x: Value, axis: int, *, last: bool = False) -> Value:
    """The position of the first, or last, maximum or minimum. The axis stays, with size 1."""
    found, positions = is_extreme(g, x, g.reduce(combine, x, [axis])), g.positions(x.shape, axis)
    if last:
        return g.reduce("max", g.where(found, positions, 0), [axis])
    return g.reduce("min", g.where(found, positions, x.shape[axis]), [axis])


@importer("ArgMax", "ArgMin")
def arg_extreme(
    g: Builder, x: Value, *, node: NodeInfo, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis = normal_axis(axis, x.rank)
    g.require(1, "<=", x.shape[axis], "axis {} is empty, and so has no extreme", axis)
    extreme: Combiner = "max" if node.operator == "ArgMax" else "min"
    found = position_of(g, extreme, x, axis, last=bool(select_last_index))
    return found if keepdims else g.squeeze(found, [axis])


@importer("TopK", since=10)
def top_k(g: Builder, x: Value, k: Value, *, axis: int = -1, largest: int = 1) -> tuple[Value, Value]:
    axis, count = normal_axis(axis, x.rank), g.as_size(one_size(g, k), "k")
    g.require(count, "<=", x.shape[axis], "k is {}, but the axis has only {} elements", count, x.shape[axis])
    positions = g.emit(Sort(axis, count, descending=bool(largest)), x)
    return g.take_along(x, axis, positions), positions


@importer("TopK")
def top_k_by_attribute(g: Builder, x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return top_k(g, x, g.constant(k), axis=axis)
