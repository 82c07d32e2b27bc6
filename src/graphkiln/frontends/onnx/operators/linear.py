"""Matrix products."""

from __future__ import annotations

from graphkiln.frontends.onnx.operators.operands import as_float, broadcast_into, is_given, require_rank
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Value
from graphkiln.ops import Builder
from graphkiln.ops.rules import common_dtype


def scaled(g: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else g.cast(as_float(g, x) * factor, x.dtype)


def transposed(g: Builder, x: Value, wanted: int = 1) -> Value:
    """With the last two axes swapped, if that is wanted and there are two."""
    return g.move_axis(x, -1, -2) if wanted and x.rank > 1 else x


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
    y = scaled(g, g.matmul(transposed(g, a, transA), transposed(g, b, transB), dtype.wide), alpha)
    if is_given(c) and beta:
        y = y + broadcast_into(g, scaled(g, g.widen(c), beta), y.shape)
    return g.cast(y, dtype)
