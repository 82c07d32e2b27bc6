"""Linear models."""

from __future__ import annotations

from collections.abc import Sequence

from graphkiln.frontends.onnx.operators.ml import ml_importer
from graphkiln.frontends.onnx.operators.ml.scores import (
    Transform,
    as_matrix,
    as_rows,
    as_vector,
    best_label,
    both_classes,
    class_labels,
    transformed,
)
from graphkiln.ir import Value
from graphkiln.ops import Builder


@ml_importer("LinearRegressor")
def linear_regressor(
    g: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: Transform = "NONE",
) -> Value:
    scores = as_rows(g, x) @ g.constant(as_matrix(coefficients, targets, "coefficients").T)
    if intercepts:
        scores += as_vector(intercepts, targets, "intercepts")
    return transformed(g, scores, post_transform)


@ml_importer("LinearClassifier")
def linear_classifier(
    g: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    width = x.shape[-1] if x.rank else None
    count = len(intercepts) or (1 if len(coefficients) == width else len(labels))
    scores = linear_regressor(g, x, coefficients=coefficients, intercepts=intercepts, targets=count)
    if count > 1:
        return best_label(g, scores, labels), transformed(g, scores, post_transform)
    both = both_classes(g, scores)
    if len(labels) == 2:
        return best_label(g, both, labels), transformed(g, both, post_transform)
    sides = class_labels([0, 1], ["0", "1"] if classlabels_strings else [])
    return best_label(g, both, sides), transformed(g, scores, post_transform)
