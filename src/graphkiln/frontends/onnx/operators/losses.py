"""Classification losses."""

from __future__ import annotations

from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.operators.softmax import log_softmax
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import require_within
from graphkiln.ops.shape_rules import normal_axis

Reduction: TypeAlias = Literal["none", "sum", "mean"]


@importer("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    g: Builder,
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Value:
    classes = x.shape[normal_axis(1, x.rank)]
    labels = g.with_shape(labels, (x.shape[0], *x.shape[2:]), "the sizes of the labels and the input")
    labels = g.cast(labels, DType.INT64)
    ignored = g.constant(False) if ignore_index is None else g.apply("eq", labels, ignore_index)
    labels = g.where(ignored, 0, labels)
    require_within(g, labels, 0, classes - 1, "a label")
    if weights is None:
        weights = g.full([classes], 1, x.dtype)
    weights = g.with_shape(weights, [classes], "the numbers of weights and classes")
    shares = g.where(ignored, 0, g.widen(g.gather(weights, 0, labels)))
    loss = g.where(ignored, 0, -g.widen(g.take_along(x, 1, labels[:, None])[:, 0]) * shares)
    if reduction != "none":
        loss, total = (g.reshape(g.reduce("add", terms, range(terms.rank)), ()) for terms in (loss, shares))
        loss = loss / total if reduction == "mean" else loss
    return g.cast(loss, x.dtype)


@importer("SoftmaxCrossEntropyLoss")
def cross_entropy(
    g: Builder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> tuple[Value, Value]:
    logs = log_softmax(g, g.widen(scores), 1)
    loss = negative_log_likelihood(g, logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return g.cast(loss, scores.dtype), g.cast(logs, scores.dtype)
