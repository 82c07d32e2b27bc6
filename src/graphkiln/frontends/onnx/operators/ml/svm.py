"""Support vector machines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.attribute_groups import grouping
from graphkiln.frontends.onnx.operators.loops import repeat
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
from graphkiln.ir import Array, DType, Value
from graphkiln.ops import Builder

# LIBSVM's settings for turning pairwise probabilities into those of classes.
_SMALLEST_PROBABILITY = 1e-7
_TOLERANCE = 0.005
_MAX_SWEEPS = 100


@dataclass(frozen=True, kw_only=True)
class Kernel:
    kernel_type: Literal["LINEAR", "POLY", "RBF", "SIGMOID"] = "LINEAR"
    kernel_params: Sequence[float] = ()
    support_vectors: Sequence[float] = ()

    def similarities(self, g: Builder, x: Value, count: int) -> Value:
        """Of each row to each of the `count` support vectors."""
        vectors = as_matrix(self.support_vectors, count, "elements of the support vectors")
        gamma, offset, degree = as_vector(self.kernel_params or [0, 0, 0], 3, "kernel parameters").tolist()
        if self.kernel_type == "RBF":
            return g.apply("exp", -gamma * _squared_distances(g, x, vectors))
        products = x @ g.constant(vectors.T)
        if self.kernel_type == "POLY":
            return g.apply("pow", gamma * products + offset, degree)
        return g.apply("tanh", gamma * products + offset) if self.kernel_type == "SIGMOID" else products


def _squared_distances(g: Builder, x: Value, vectors: Array) -> Value:
    """By a matmul, in float64 because its terms nearly cancel."""
    x, vectors = g.cast(x, DType.FLOAT64), vectors.astype(np.float64)
    squares = x @ g.constant(-2 * vectors.T) + (vectors * vectors).sum(1) + g.reduce("add", x * x, [1])
    return g.cast(squares, DType.FLOAT32)


def _linear_scores(
    g: Builder, x: Value, coefficients: Sequence[float], rho: Sequence[float], count: int
) -> Value:
    weights = as_matrix(coefficients, count, "coefficients")
    return x @ g.constant(weights.T) + as_vector(rho[:1], 1, "rho")


@ml_importer("SVMRegressor")
@grouping("kernel", Kernel)
def svm_regressor(
    g: Builder,
    x: Value,
    *,
    kernel: Kernel,
    coefficients: Sequence[float],
    rho: Sequence[float],
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Transform = "NONE",
) -> Value:
    x = kernel.similarities(g, as_rows(g, x), n_supports) if n_supports else as_rows(g, x)
    scores = _linear_scores(g, x, coefficients, rho, 1)
    if one_class:
        scores = g.where(scores > 0, g.constant(1, DType.FLOAT32), -1)
    return transformed(g, scores, post_transform)


@ml_importer("SVMClassifier")
@grouping("kernel", Kernel)
def svm_classifier(
    g: Builder,
    x: Value,
    *,
    kernel: Kernel,
    coefficients: Sequence[float],
    rho: Sequence[float],
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    """With support vectors, there is a decision between each pair of classes, and the decisions vote."""
    x, labels = as_rows(g, x), class_labels(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        scores = _linear_scores(g, x, coefficients, rho, classes)
        return best_label(g, scores, labels), transformed(g, scores, post_transform)
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise ModelError(f"`vectors_per_class` must hold a count for each of the {classes} classes")
    pairs = classes * (classes - 1) // 2
    offsets = as_vector(rho[:pairs], pairs, "elements of rho")
    similarities = kernel.similarities(g, x, sum(vectors_per_class))
    weights = as_matrix(coefficients, classes - 1, "coefficients")
    scores = _decisions(g, similarities, weights, vectors_per_class) + offsets
    votes = g.reduce("add", _by_class(g, g.cast(scores > 0, DType.FLOAT32), classes), [2])[:, :, 0]
    if prob_a or prob_b:
        slopes = as_vector(prob_a, pairs, "elements of prob_a")
        shifts = as_vector(prob_b, pairs, "elements of prob_b")
        chances = g.apply("sigmoid", -(scores * slopes + shifts))
        chances = g.clip(chances, _SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
        scores = _coupled(g, _by_class(g, chances, classes))
    elif classes == 2:
        scores = both_classes(g, scores)
    return best_label(g, votes, labels), transformed(g, scores, post_transform)


def _decisions(g: Builder, similarities: Value, weights: Array, counts: Sequence[int]) -> Value:
    """For each pair of classes. A support vector has a weight against each class but its own."""
    if weights.shape[1] != sum(counts):
        raise ModelError(f"{weights.size} coefficients do not suit {sum(counts)} support vectors")
    spans = [slice(end - count, end) for count, end in zip(counts, np.cumsum(counts).tolist(), strict=True)]
    against = g.concat([similarities[:, span] @ g.constant(weights[:, span].T) for span in spans], 1)
    first, second = np.triu_indices(len(counts), 1)
    sides = first * len(weights) + second - 1, second * len(weights) + first
    return g.gather(against, 1, g.constant(sides[0])) + g.gather(against, 1, g.constant(sides[1]))


def _by_class(g: Builder, chances: Value, classes: int) -> Value:
    """`[rows, i, j]`: the chance that class i beats class j, from those of the pairs with i < j."""
    first, second = np.triu_indices(classes, 1)
    pair = np.zeros((classes, classes), np.int64)
    pair[first, second] = pair[second, first] = np.arange(len(first))
    below = np.tri(classes, k=-1, dtype=np.float32)
    return g.gather(chances, 1, g.constant(pair)) * (below.T - below) + below


def _coupled(g: Builder, beats: Value) -> Value:
    """The probabilities that best agree with the pairwise ones: Wu, Lin and Weng's second method.

    It minimises `p @ quadratic @ p` one class at a time, and stops early, which shows in the third digit.
    """
    rows, classes, _ = beats.shape
    assert isinstance(classes, int)
    beaten = g.move_axis(beats, 1, 2)
    diagonal, crossed = g.reduce("add", beaten * beaten, [2])[:, :, 0], beats * beaten
    start = g.full((rows, classes), 1 / classes, beats.dtype), g.full((rows, 1), True, DType.BOOL)

    def improve(trip: Value, p: Value, unsettled: Value) -> list[Value]:
        turn = trip % classes
        gradient = diagonal * p - g.reduce("add", crossed * p[:, None], [2])[:, :, 0]
        error = g.reduce("add", p * gradient, [1]) - gradient
        is_far = g.reduce("max", g.apply("abs", error), [1]) >= _TOLERANCE / classes
        unsettled = g.where(turn > 0, unsettled, is_far)
        change = g.where(unsettled & g.apply("eq", g.iota(classes), turn), error / diagonal, 0)
        goes_on = g.reshape(g.reduce("max", unsettled, [0]), ())
        return [goes_on, (p + change) / (1 + g.reduce("add", change, [1])), unsettled]

    return repeat(g, g.constant(_MAX_SWEEPS * classes), improve, start)[0]
