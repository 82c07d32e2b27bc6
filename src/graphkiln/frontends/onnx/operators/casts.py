"""Conversions between element types."""

from __future__ import annotations

from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import Value
from graphkiln.ops import Builder


@importer("Cast")
def cast(g: Builder, x: Value, *, to: int) -> Value:
    return g.cast(x, element_type(to))


@importer("CastLike")
def cast_like(g: Builder, x: Value, like: Value) -> Value:
    return g.cast(x, like.dtype)
