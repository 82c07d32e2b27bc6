"""Det and Inverse, by Gaussian elimination with partial pivoting, a column to a trip."""

from __future__ import annotations

from graphkiln.frontends.onnx.operators.loops import repeat
from graphkiln.frontends.onnx.operators.ordering import position_of
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.shape_rules import normal_axis


def _square_matrices(g: Builder, x: Value) -> Value:
    size = g.same_size(x.shape[normal_axis(-2, x.rank)], x.shape[-1], "the sides of the matrix")
    return g.reshape(g.widen(x), (dims.product(x.shape[:-2]), size, size))


def _pivoted(g: Builder, matrices: Value, k: Value) -> tuple[Value, Value, Value]:
    """The matrices with the best pivot for column `k` swapped into row `k`, its old row, and the pivot."""
    rows, column = g.iota(matrices.shape[1]), g.gather(matrices, 2, k)
    best = position_of(g, "max", g.where(rows < k, -1, g.apply("abs", column)), 1)
    order = g.where(g.apply("eq", rows, k), best, g.where(g.apply("eq", rows, best), k, rows))
    return g.gather(matrices, 0, g.positions(order.shape, 0), order), best, g.take_along(column, 1, best)


@importer("Det")
def determinant(g: Builder, x: Value) -> Value:
    start = _square_matrices(g, x)
    count, size, _ = start.shape

    def eliminate(k: Value, matrices: Value, product: Value) -> list[Value]:
        matrices, best, pivot = _pivoted(g, matrices, k)
        factors = g.where((g.iota(size) <= k) | g.apply("eq", pivot, 0), 0, g.gather(matrices, 2, k) / pivot)
        matrices = matrices - factors[..., None] * g.gather(matrices, 1, k)[:, None]
        return [g.constant(True), matrices, product * g.where(g.apply("eq", best, k), pivot, -pivot)]

    _, product = repeat(g, g.constant(size), eliminate, [start, g.full((count, 1), 1, start.dtype)])
    return g.cast(g.reshape(product, x.shape[:-2]), x.dtype)


@importer("Inverse", domain="com.microsoft")
def inverse(g: Builder, x: Value) -> Value:
    """The steps that turn a matrix into the identity turn an identity beside it into the inverse."""
    start = _square_matrices(g, x)
    size = start.shape[1]
    identity = g.cast(g.apply("eq", g.iota(size)[:, None], g.iota(size)), start.dtype)

    def eliminate(k: Value, matrices: Value) -> list[Value]:
        matrices, _, pivot = _pivoted(g, matrices, k)
        row = (g.gather(matrices, 1, k) / pivot)[:, None]
        cleared = matrices - g.gather(matrices, 2, k)[..., None] * row
        return [g.constant(True), g.where(g.apply("eq", g.iota(size)[:, None], k), row, cleared)]

    (both,) = repeat(
        g, g.constant(size), eliminate, [g.concat([start, g.broadcast(identity, start.shape)], 2)]
    )
    return g.cast(g.reshape(g.narrow(both, 2, size, size), x.shape), x.dtype)
