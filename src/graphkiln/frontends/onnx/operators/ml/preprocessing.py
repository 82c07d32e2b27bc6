"""Steps that scale, fill, pick and join numeric features."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.ml import ml_importer
from graphkiln.ir import DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import broadcast_into


def _per_feature(g: Builder, elements: Sequence[float], x: Value) -> Value:
    """One element for each feature of `x`, or one for all."""
    return broadcast_into(g, g.constant(elements[0] if len(elements) == 1 else elements, x.dtype), x.shape)


def _precise(g: Builder, x: Value) -> Value:
    return x if x.dtype is DType.FLOAT64 else g.cast(x, DType.FLOAT32)


@ml_importer("Scaler")
def scaler(g: Builder, x: Value, *, offset: Sequence[float] = (), scale: Sequence[float] = ()) -> Value:
    x = _precise(g, x)
    return g.cast((x - _per_feature(g, offset or [0], x)) * _per_feature(g, scale or [1], x), DType.FLOAT32)


@ml_importer("Normalizer")
def normalizer(g: Builder, x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    x = _precise(g, x)
    if norm == "L2":
        divisor = g.apply("sqrt", g.reduce("add", x * x, [-1]))
    else:
        divisor = g.reduce("max", x, [-1]) if norm == "MAX" else g.reduce("add", g.apply("abs", x), [-1])
    return g.cast(x / g.where(g.apply("eq", divisor, 0), 1, divisor), DType.FLOAT32)


@ml_importer("Binarizer")
def binarizer(g: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    return g.cast((x if x.dtype.is_float else g.cast(x, DType.FLOAT64)) > threshold, x.dtype)


@ml_importer("Imputer")
def imputer(
    g: Builder,
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    fills = imputed_value_floats if x.dtype.is_float else imputed_value_int64s
    replaced = replaced_value_float if x.dtype.is_float else replaced_value_int64
    if not fills:
        raise ModelError(f"it has no imputed values for {x.dtype}")
    is_missing = g.apply("isnan", x) if math.isnan(replaced) else g.apply("eq", x, replaced)
    return g.where(is_missing, _per_feature(g, fills, x), x)


@ml_importer("ArrayFeatureExtractor")
def array_feature_extractor(g: Builder, x: Value, indices: Value) -> Value:
    return g.gather(x[None] if x.rank == 1 else x, -1, g.flatten(indices))


@ml_importer("FeatureVectorizer")
def feature_vectorizer(g: Builder, *inputs: Value, inputdimensions: Sequence[int]) -> Value:
    """Each input is cut, or filled with zeros, to its stated number of features."""
    if len(inputs) != len(inputdimensions):
        raise ModelError(f"it has {len(inputs)} inputs, but {len(inputdimensions)} input dimensions")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows, *features = x.shape if x.rank > 1 else (1, *x.shape)
        x = g.reshape(g.cast(x, DType.FLOAT32), (rows, dims.product(features)))
        parts.append(g.pad(x, (0, 0), (0, width - x.shape[1])))
    return g.concat(parts, 1)
