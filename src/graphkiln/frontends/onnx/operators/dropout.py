"""Dropout, which does nothing unless a model asks for training mode."""

from __future__ import annotations

import numpy as np

from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import scalar
from graphkiln.ir import Array, DType, TensorType, Value
from graphkiln.ops import Builder
from graphkiln.ops.opaque import Stateful, interpret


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
    seed: int = 0,
) -> list[Value]:
    if training is None or (training.data is not None and not training.data.any()):
        return dropout_1(g, x, node=node)
    share = 0.5 if ratio is None else g.cast(scalar(g, ratio), DType.FLOAT64)
    share = g.where(scalar(g, training), g.operand(share, DType.FLOAT64), 0)
    generator = np.random.RandomState(seed % 2**32)  # the one that ONNX's own tests draw from

    def draw(like: Array) -> Array:
        return generator.uniform(size=like.shape)

    kept = interpret(g, draw, [x], TensorType(DType.FLOAT64, x.shape), kind=Stateful)[0] >= share
    scaled = g.widen(x) * g.cast(kept, x.dtype.wide) * g.cast(1 / (1 - share), x.dtype.wide)
    return [g.cast(scaled, x.dtype), kept]
