"""Dropout, which does nothing unless a model asks for training mode."""

from __future__ import annotations

import numpy as np

from graphkiln.frontends.onnx.operators.randomness import uniform
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import scalar
from graphkiln.ir import Array, DType, TensorType, Value
from graphkiln.ops import Builder
from graphkiln.ops.opaque import interpret


@importer("Dropout")
def dropout_1(g: Builder, x: Value, *, node: NodeInfo) -> list[Value]:
    return [x, g.full(x.shape, 1, DType.BOOL if node.opset >= 10 else x.dtype)]


@importer("Dropout", since=12)
def dropout(
    g: Builder,
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    node: NodeInfo,
    seed: int | None = None,
) -> list[Value]:
    if training is None or (training.data is not None and not training.data.any()):
        return dropout_1(g, x, node=node)
    draws = uniform(g, x.shape, None) if seed is None else _seeded_draws(g, x, seed)
    share = g.constant(0.5) if ratio is None else scalar(g, ratio)
    share = g.where(scalar(g, training), g.cast(share, draws.dtype), 0)
    kept = draws >= share
    scaled = g.widen(x) * g.cast(kept, x.dtype.wide) * g.cast(1 / (1 - share), x.dtype.wide)
    return [g.cast(scaled, x.dtype), kept]


def _seeded_draws(g: Builder, x: Value, seed: int) -> Value:
    """A seed asks for a mask that can be reproduced, so it selects the generator of ONNX's reference."""

    def draw(like: Array) -> Array:
        return np.asarray(np.random.RandomState(seed % 2**32).uniform(size=like.shape))

    return interpret(g, draw, [x], TensorType(DType.FLOAT64, x.shape))[0]
