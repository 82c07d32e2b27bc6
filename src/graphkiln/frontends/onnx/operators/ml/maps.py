"""Conversions between maps and tensors. They are interpreted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.onnx.operators.casts import convert
from graphkiln.frontends.onnx.operators.ml import ml_importer
from graphkiln.frontends.onnx.operators.ml.scores import as_rows, class_labels
from graphkiln.ir import Array, DType, MapType, SequenceType, TensorType, Value
from graphkiln.ops import Builder
from graphkiln.ops.opaque import OpenTensor, interpret

_CAST_TYPES = {"TO_FLOAT": DType.FLOAT32, "TO_INT64": DType.INT64, "TO_STRING": DType.STRING}


def _map_type(x: Value, key: DType) -> MapType:
    if not isinstance(x.type, MapType) or x.type.key is not key:
        raise ModelError(f"expected a map with keys of type {key}, not {x.type}")
    return x.type


@ml_importer("ZipMap")
def zip_map(
    g: Builder, x: Value, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Value:
    labels, x = class_labels(classlabels_int64s, classlabels_strings), as_rows(g, x)
    g.same_size(x.shape[1], len(labels), "the numbers of columns and labels")
    keys = labels.tolist()

    def label_rows(rows: Array) -> list[dict[Any, float]]:
        return [dict(zip(keys, row, strict=True)) for row in rows.tolist()]

    return interpret(g, label_rows, [x], SequenceType(MapType(DType.of(labels.dtype), x.dtype)))[0]


@ml_importer("DictVectorizer")
def dict_vectorizer(
    g: Builder, x: Value, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Value:
    dtype = _map_type(x, DType.STRING if string_vocabulary else DType.INT64).value
    vocabulary, absent = string_vocabulary or int64_vocabulary, "" if dtype is DType.STRING else 0

    def vectorise(entries: dict[Any, Any]) -> Array:
        return np.array([[entries.get(key, absent) for key in vocabulary]], dtype.numpy)

    return interpret(g, vectorise, [x], TensorType(dtype, (1, len(vocabulary))))[0]


@ml_importer("CastMap")
def cast_map(
    g: Builder,
    x: Value,
    *,
    cast_to: Literal["TO_FLOAT", "TO_INT64", "TO_STRING"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
) -> Value:
    dtype = _map_type(x, DType.INT64).value
    width = None if map_form == "DENSE" else g.as_size(max_map, "max_map")

    def lay_out(entries: dict[int, Any]) -> Array:
        if not all(isinstance(key, int | np.integer) and (width is None or key >= 0) for key in entries):
            raise InputError(f"the map's keys must be integers{'' if width is None else ' from 0 up'}")
        keys = sorted(entries) if width is None else range(max_map)
        return np.array(
            [[entries.get(key, "0" if dtype is DType.STRING else 0) for key in keys]], dtype.numpy
        )

    return convert(g, interpret(g, lay_out, [x], OpenTensor(dtype, (1, width)))[0], _CAST_TYPES[cast_to])
