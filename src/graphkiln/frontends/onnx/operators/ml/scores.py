"""What all classifiers and regressors do with their inputs, their scores and their labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.ordering import position_of
from graphkiln.ir import Array, DType, Value
from graphkiln.ops import Builder, Softmax

Transform: TypeAlias = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]

_NEGLIGIBLE_SCORE = 1e-7
_WINITZKI = 0.147


def as_rows(g: Builder, x: Value, dtype: DType = DType.FLOAT32) -> Value:
    """A matrix with a row for each sample. A vector is one sample."""
    if x.rank not in (1, 2):
        raise ModelError(f"the input must have rank 1 or 2, but is {x.type}")
    return g.cast(x if x.rank == 2 else x[None], dtype)


def as_matrix(elements: Sequence[float], rows: int, name: str) -> Array:
    if rows < 1 or not elements or len(elements) % rows:
        raise ModelError(f"the {len(elements)} {name} do not make {rows} rows")
    return np.array(elements, np.float32).reshape(rows, -1)


def as_vector(elements: Sequence[float], size: int, name: str) -> Array:
    if len(elements) != size:
        raise ModelError(f"expected {size} {name}, not {len(elements)}")
    return np.array(elements, np.float32)


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> Array:
    if not (strings or integers):
        raise ModelError("it has no class labels")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def transformed(g: Builder, scores: Value, transform: Transform) -> Value:
    if transform == "LOGISTIC":
        return g.apply("sigmoid", scores)
    if transform == "PROBIT":
        return math.sqrt(2) * _inverse_erf(g, 2 * scores - 1)
    if transform == "NONE":
        return scores
    if transform == "SOFTMAX_ZERO":
        scores = g.where(g.apply("abs", scores) <= _NEGLIGIBLE_SCORE, -math.inf, scores)
    return g.emit(Softmax(1), scores)


def _inverse_erf(g: Builder, x: Value) -> Value:
    """Winitzki's approximation, good to 0.2%. ONNX's reference and ONNX Runtime both use it."""
    logarithm = g.apply("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    root = g.apply("sqrt", middle * middle - logarithm / _WINITZKI)
    return g.apply("sign", x) * g.apply("sqrt", g.apply("max", root - middle, 0))


def both_classes(g: Builder, score: Value, *, is_probability: bool = False) -> Value:
    """The scores of two classes, from a column of the second one's."""
    return g.concat([1 - score if is_probability else -score, score], 1)


def best_label(g: Builder, scores: Value, labels: Array) -> Value:
    """The label of each row's highest score. The first wins a tie."""
    if scores.shape[1] != len(labels):
        raise ModelError(f"it has {len(labels)} class labels, but gives {scores.shape[1]} scores")
    return g.gather(g.constant(labels), 0, position_of(g, "max", scores, 1)[:, 0])
