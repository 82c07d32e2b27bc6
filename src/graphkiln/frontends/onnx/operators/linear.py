"""Matrix products."""

from __future__ import annotations

from functools import partial

from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.einsum import einsum
from graphkiln.ops.lowerings.operands import (
    as_float,
    broadcast_into,
    is_given,
    require_rank,
    scaled,
    transposed,
)
from graphkiln.ops.shape_rules import common_dtype


@importer("MatMul")
def matmul(g: Builder, a: Value, b: Value) -> Value:
    return a @ b


@importer("Gemm")
def gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require_rank(b, 2, "B")
    dtype = common_dtype(a.tensor, b.tensor)
    product = g.matmul(transposed(g, a, transA), transposed(g, b, transB), dtype.wide)
    # Scaled integers have fractions, which must be added up before they are dropped.
    widen = g.widen if (alpha, beta) == (1, 1) else partial(as_float, g)
    y = scaled(g, widen(product), alpha)
    if is_given(c) and beta:
        y = y + broadcast_into(g, scaled(g, widen(c), beta), y.shape)
    return g.cast(y, dtype)


importer("Einsum")(einsum)
