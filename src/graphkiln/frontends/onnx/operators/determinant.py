"""Det."""

from __future__ import annotations

from graphkiln.frontends.onnx.operators.loops import repeat
from graphkiln.frontends.onnx.operators.ordering import position_of
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.shape_rules import normal_axis


@importer("Det")
def determinant(g: Builder, x: Value) -> Value:
    """By Gaussian elimination with partial pivoting, a column to a trip."""
    size = g.same_size(x.shape[normal_axis(-2, x.rank)], x.shape[-1], "the sides of the matrix")
    count = dims.product(x.shape[:-2])

    def eliminate(k: Value, matrices: Value, product: Value) -> list[Value]:
        rows, column = g.iota(size), g.gather(matrices, 2, k)
        best = position_of(g, "max", g.where(rows < k, -1, g.apply("abs", column)), 1)
        order = g.where(g.apply("eq", rows, k), best, g.where(g.apply("eq", rows, best), k, rows))
        matrices = g.gather(matrices, 0, g.iota(count)[:, None], order)
        pivot = g.take_along(column, 1, best)
        factors = g.where((rows <= k) | g.apply("eq", pivot, 0), 0, g.gather(matrices, 2, k) / pivot)
        matrices = matrices - factors[..., None] * g.gather(matrices, 1, k)[:, None]
        return [g.constant(True), matrices, product * g.where(g.apply("eq", best, k), pivot, -pivot)]

    start = g.reshape(g.widen(x), (count, size, size)), g.full((count, 1), 1, x.dtype.wide)
    _, product = repeat(g, g.constant(size), eliminate, start)
    return g.cast(g.reshape(product, x.shape[:-2]), x.dtype)
