"""Rotary position embeddings."""

from __future__ import annotations

from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Dim, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.attention import join_heads, split_heads
from graphkiln.ops.lowerings.operands import broadcast_into
from graphkiln.ops.shape_rules import with_item


def _rotate(g: Builder, x: Value, cosines: Value, sines: Value, interleaved: int, span: Dim) -> Value:
    """Turns pairs among the first `span` features of each head. Angles are `[batch, positions, pairs]`."""
    batch, _, positions, features = x.shape
    pairs = span // 2
    fits = dims.less(0, span) * dims.less(span, features + 1) * (1 - span % 2)
    g.require(1, "<=", fits, "cannot rotate {} of {} features in pairs", span, features)
    shape = batch, positions, pairs
    cos, sin = (g.widen(broadcast_into(g, table, shape))[:, None] for table in (cosines, sines))
    starts, step = ((0, 1), 2) if interleaved else ((0, pairs), 1)
    real, imaginary = (g.narrow(g.widen(x), 3, start, pairs, step) for start in starts)
    turned = [cos * real - sin * imaginary, sin * real + cos * imaginary]
    if interleaved:
        joined = g.reshape(g.stack(turned, 4), with_item(x.shape, 3, 2 * pairs))
    else:
        joined = g.concat(turned, 3)
    rest = g.narrow(x, 3, 2 * pairs, features - 2 * pairs)
    return g.with_shape(g.concat([g.cast(joined, x.dtype), rest], 3), x.shape)


@importer("RotaryEmbedding")
def rotary_embedding(
    g: Builder,
    x: Value,
    cosines: Value,
    sines: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(g, x, num_heads)
    if position_ids is not None:
        cosines, sines = (g.gather(table, 0, position_ids) for table in (cosines, sines))
    y = _rotate(g, heads, cosines, sines, interleaved, rotary_embedding_dim or heads.shape[3])
    return y if x.rank == 4 else g.with_shape(join_heads(g, y), x.shape)
