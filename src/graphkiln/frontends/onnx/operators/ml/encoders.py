"""Operators that look elements up in a table. Numbers are found by compiled code; strings are interpreted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.ml import ml_importer
from graphkiln.frontends.onnx.sizes import one_size
from graphkiln.ir import Array, DType, TensorType, Value
from graphkiln.ops import Builder
from graphkiln.ops.opaque import interpret

_UNUSED = "_Unused"


def _position_among(g: Builder, x: Value, keys: Array) -> Value:
    """Where each element is among the keys, or their number if it is not. The last of equal keys wins."""
    absent = len(keys)
    if (x.dtype is DType.STRING) != (keys.dtype == object):
        raise ModelError(f"its keys are {DType.of(keys.dtype)}, but its input is {x.dtype}")
    if x.dtype is DType.STRING:
        positions = {key: position for position, key in enumerate(keys)}
        find = np.frompyfunc(lambda text: positions.get(text, absent), 1, 1)
        return interpret(g, find, [x], TensorType(DType.INT64, x.shape))[0]
    x = g.cast(x, DType.of(np.result_type(x.dtype.wide.numpy, keys.dtype)))
    if x.dtype.is_integer and np.array_equal(keys, np.arange(absent)):
        return g.where((x >= 0) & (x < absent), g.cast(x, DType.INT64), absent)
    is_nan = np.isnan(keys)
    order = np.argsort(keys, kind="stable")[: absent - is_nan.sum()]
    found = g.full(x.shape, absent, DType.INT64)
    if order.size:
        ordered = g.constant(keys[order], x.dtype)
        last = _last_not_above(g, x, ordered, order.size)
        found = g.where(
            g.apply("eq", g.gather(ordered, 0, last), x), g.gather(g.constant(order), 0, last), absent
        )
    return g.where(g.apply("isnan", x), int(np.flatnonzero(is_nan)[-1]), found) if is_nan.any() else found


def _last_not_above(g: Builder, x: Value, ordered: Value, count: int) -> Value:
    """A binary search, which gives 0 where every key is above `x`."""
    low = g.constant(0)
    while count > 1:
        middle = low + count // 2
        low, count = g.where(g.gather(ordered, 0, middle) <= x, middle, low), count - count // 2
    return low


def _encode(g: Builder, x: Value, keys: Array, values: Array, default: object) -> Value:
    if keys.ndim != 1 or keys.shape != values.shape:
        raise ModelError(f"it has {keys.size} keys, but {values.size} values")
    table = np.append(values, np.array(default, values.dtype))
    return g.gather(g.constant(table, DType.of(values.dtype)), 0, _position_among(g, x, keys))


def _one_of(
    what: str, tensor: Array | None, strings: Sequence[str], integers: Sequence[int], floats: Sequence[float]
) -> Array:
    if [tensor is not None, bool(strings), bool(integers), bool(floats)].count(True) != 1:
        raise ModelError(f"exactly one attribute must give its {what}")
    dtype = object if strings else np.int64 if integers else np.float32
    return np.array(strings or integers or floats, dtype) if tensor is None else tensor


@ml_importer("CategoryMapper")
def category_mapper(
    g: Builder,
    x: Value,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_int64: int = -1,
    default_string: str = _UNUSED,
) -> Value:
    strings, integers = np.array(cats_strings, object), np.array(cats_int64s, np.int64)
    if x.dtype is DType.STRING:
        return _encode(g, x, strings, integers, default_int64)
    return _encode(g, x, integers, strings, default_string)


@ml_importer("LabelEncoder")
def label_encoder_1(
    g: Builder,
    x: Value,
    *,
    classes_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = _UNUSED,
) -> Value:
    return category_mapper(
        g,
        x,
        cats_strings=classes_strings,
        cats_int64s=range(len(classes_strings)),
        default_int64=default_int64,
        default_string=default_string,
    )


@ml_importer("LabelEncoder", since=2)
def label_encoder(
    g: Builder,
    x: Value,
    *,
    keys_tensor: Array | None = None,
    keys_strings: Sequence[str] = (),
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    values_tensor: Array | None = None,
    values_strings: Sequence[str] = (),
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    default_tensor: Array | None = None,
    default_string: str = _UNUSED,
    default_int64: int = -1,
    default_float: float = -0.0,
) -> Value:
    keys = _one_of("keys", keys_tensor, keys_strings, keys_int64s, keys_floats)
    values = _one_of("values", values_tensor, values_strings, values_int64s, values_floats)
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _encode(g, x, keys, values, default if default_tensor is None else default_tensor.item())


@ml_importer("OneHotEncoder")
def one_hot_encoder(
    g: Builder, x: Value, *, cats_strings: Sequence[str] = (), cats_int64s: Sequence[int] = (), zeros: int = 1
) -> Value:
    categories = _one_of("categories", None, cats_strings, cats_int64s, ())
    positions = _position_among(g, g.cast(x, DType.INT64) if x.dtype.is_float else x, categories)
    if not zeros:
        is_unknown = g.cast(g.apply("eq", positions, len(categories)), DType.INT64)
        unknown = one_size(g, g.reduce("add", is_unknown, range(x.rank)))
        g.require(unknown, "==", 0, "{} of the input's elements are in no known category", unknown)
    return g.cast(g.apply("eq", positions[..., None], g.iota(len(categories))), DType.FLOAT32)
