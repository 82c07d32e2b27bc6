"""Tensors made from attributes and sizes."""

from __future__ import annotations

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.casts import convert
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import axis_values, one_size, scalar, settled, usually
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import Array, Dim, DType, Value, dims
from graphkiln.ir.folding import symbolic_elements
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import is_constant, require_rank, zero
from graphkiln.ops.shape_rules import common_dtype, normal_axis


@importer("Constant")
def constant(
    g: Builder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
) -> Value:
    forms = {
        None: (value, sparse_value),
        np.int64: (value_int, value_ints),
        np.float32: (value_float, value_floats),
        object: (value_string, value_strings),
    }
    given = [np.asarray(form, dtype) for dtype, pair in forms.items() for form in pair if form is not None]
    if len(given) != 1:
        raise ModelError(f"it needs one value attribute, but has {len(given)}")
    return g.constant(given[0], DType.of(given[0].dtype))


@importer("ConstantOfShape")
def constant_of_shape(g: Builder, shape: Value, *, value: Array | None = None) -> Value:
    fill = g.constant(0, DType.FLOAT32) if value is None else scalar(g, g.constant(value))
    return g.full([g.as_size(size) for size in axis_values(g, shape)], fill, fill.dtype)


@importer("Shape")
def shape_of(g: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.constant(x.shape[start:end], DType.INT64)


@importer("Size")
def size_of(g: Builder, x: Value) -> Value:
    return g.constant(x.tensor.size, DType.INT64)


@importer("Range")
def range_(g: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = common_dtype(start.tensor, limit.tensor, delta.tensor)
    working = element_type(stash_type or 1) if dtype.is_float and dtype.bits < 32 else dtype
    start, limit, delta = (g.cast(scalar(g, x), working) for x in (start, limit, delta))
    steps = g.cast(g.iota(_range_length(g, start, limit, delta)), working)
    if not is_constant(delta, 1):
        steps = steps * delta
    return g.cast(steps if is_constant(start, 0) else start + steps, dtype)


def _range_length(g: Builder, start: Value, limit: Value, delta: Value) -> Dim:
    is_still = one_size(g, g.apply("eq", delta, 0))
    g.require(is_still, "==", 0, "the step of a range cannot be 0")
    if start.dtype.is_float:
        span = g.cast(limit - start, DType.FLOAT64)
        length = one_size(g, convert(g, g.apply("ceil", span / g.cast(delta, DType.FLOAT64)), DType.INT64))
    elif _is_over_sizes(start, limit, delta):
        first, end, step = (one_size(g, x) for x in (start, limit, delta))
        sign = 1 - 2 * dims.less(step, 0)
        length = dims.ceil_div((end - first) * sign, step * sign)
    else:
        start, limit, delta = (g.cast(x, DType.INT64) for x in (start, limit, delta))
        length = one_size(g, (limit - start + delta - g.apply("sign", delta)) / delta)
    return length if usually(g, 0, length) else settled(g, dims.maximum(length, 0))


def _is_over_sizes(start: Value, limit: Value, delta: Value) -> bool:
    """Whether the bounds can be read as sizes. Others, such as times in nanoseconds, may be too large."""
    if is_constant(start, 0) and is_constant(delta, 1):
        return True
    return all(symbolic_elements(x) is not None for x in (start, limit, delta))


@importer("EyeLike")
def eye_like(g: Builder, x: Value, *, k: int = 0, dtype: int | None = None) -> Value:
    require_rank(x, 2)
    return g.cast(g.apply("eq", _diagonals(g, x), k), x.dtype if dtype is None else element_type(dtype))


@importer("Trilu")
def triangle(g: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonals, edge = _diagonals(g, x), 0 if k is None else g.cast(scalar(g, k), DType.INT64)
    return g.where(diagonals >= edge if upper else diagonals <= edge, x, zero(g, x.dtype))


def _diagonals(g: Builder, x: Value) -> Value:
    """For each place in the last two axes, how far it lies above the main diagonal."""
    return g.positions(x.shape, -1) - g.positions(x.shape, -2)


@importer("OneHot")
def one_hot(
    g: Builder, indices: Value, depth: Value, values: Value, *, node: NodeInfo, axis: int = -1
) -> Value:
    classes = g.as_size(one_size(g, g.cast(depth, DType.INT64)), "the depth")
    axis = normal_axis(axis, indices.rank + 1)
    indices = g.unsqueeze(g.cast(indices, DType.INT64), [axis])
    positions = g.positions([classes if at == axis else 1 for at in range(indices.rank)], axis)
    values = g.with_shape(g.flatten(values), [2], "the number of values and 2")
    if node.opset >= 11:
        indices = g.where(indices < 0, indices + classes, indices)
    return g.where(g.apply("eq", indices, positions), values[1], values[0])
