"""The Reduce family, and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import one_size
from graphkiln.ir import DType, Value, dims
from graphkiln.ops import Builder, Cumulative, recur
from graphkiln.ops.lowerings.operands import as_float, flipped, is_given, pad_axis
from graphkiln.ops.reductions import Combiner, identity_of
from graphkiln.ops.shape_rules import normal_axis


def _mean(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The sum of narrow integers may overflow where their mean does not."""
    return g.mean(g.cast(x, DType.INT64) if x.dtype.is_integer and x.dtype.bits < 64 else x, axes)


def _sum_of_squares(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    wide = g.widen(x)
    return g.reduce("add", wide * wide, axes)


def l1_norm(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    return g.reduce("add", g.apply("abs", g.widen(x)), axes)


def l2_norm(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    return g.apply("sqrt", _sum_of_squares(g, as_float(g, x), axes))


def _finite_or_zero(g: Builder, peak: Value) -> Value:
    """What to subtract before `exp`, so that it does not overflow and infinities do not become NaN."""
    return g.where(g.apply("abs", peak) < math.inf, peak, 0)


def _log_sum_exp(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    x = as_float(g, x)
    shift = _finite_or_zero(g, g.reduce("max", x, axes))
    return g.apply("log", g.reduce("add", g.apply("exp", x - shift), axes)) + shift


_REDUCTIONS: dict[str, Callable[[Builder, Value, Sequence[int]], Value]] = {
    "ReduceSum": lambda g, x, axes: g.reduce("add", x, axes),
    "ReduceProd": lambda g, x, axes: g.reduce("mul", x, axes),
    "ReduceMax": lambda g, x, axes: g.reduce("max", x, axes),
    "ReduceMin": lambda g, x, axes: g.reduce("min", x, axes),
    "ReduceMean": _mean,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": l1_norm,
    "ReduceL2": l2_norm,
    "ReduceLogSum": lambda g, x, axes: g.apply("log", g.reduce("add", as_float(g, x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@importer(*_REDUCTIONS)
def reduction(
    g: Builder,
    x: Value,
    axes_input: Value | None = None,
    *,
    node: NodeInfo,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    if is_given(axes_input):
        axes = g.integers_in(axes_input)
    if not x.rank and set(axes) <= {0, -1}:  # PyTorch lets a scalar have these
        axes = ()
    if not axes and not noop_with_empty_axes:
        axes = range(x.rank)
    result = g.cast(_REDUCTIONS[node.operator](g, x, axes), x.dtype)
    return result if keepdims else g.squeeze(result, axes)


@importer("CumSum", "CumProd")
def running_total(
    g: Builder, x: Value, axis_input: Value, *, node: NodeInfo, exclusive: int = 0, reverse: int = 0
) -> Value:
    combine: Combiner = "add" if node.operator == "CumSum" else "mul"
    axis = normal_axis(g.assume(one_size(g, axis_input)), x.rank)
    if reverse:
        x = flipped(g, x, axis)
    if exclusive:
        x = pad_axis(g, x, axis, 1, -1, identity_of(combine, x.dtype))
    totals = g.emit(Cumulative(combine, axis), x)
    return flipped(g, totals, axis) if reverse else totals


@importer("LogCumSumExp")
def log_cumulative_sum_exp(g: Builder, x: Value, *, axis: int = 0) -> Value:
    """A recurrence: no one shift suits every prefix, so `Cumulative` would underflow."""

    def step(total: Value, term: Value) -> tuple[Value, Value]:
        shift = _finite_or_zero(g, g.apply("max", total, term))
        total = g.apply("log", g.apply("exp", total - shift) + g.apply("exp", term - shift)) + shift
        return total, total

    moved = g.move_axis(g.widen(x), axis, 0)
    terms = g.reshape(moved, (moved.shape[0], dims.product(moved.shape[1:]), 1))
    _, totals = recur(g, step, [g.full(terms.shape[1:], -math.inf, terms.dtype)], [terms])
    return g.cast(g.move_axis(g.reshape(totals, moved.shape), 0, axis), x.dtype)
