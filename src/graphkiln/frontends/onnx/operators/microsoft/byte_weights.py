"""Layers whose weights are stored as bytes, and whose arithmetic is in floats."""

from __future__ import annotations

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.attribute_groups import grouping
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.frontends.onnx.operators.microsoft.normalisation import embed_layer_norm
from graphkiln.frontends.onnx.operators.quantisation import dequantize
from graphkiln.frontends.onnx.operators.recurrent import Layer, lstm
from graphkiln.frontends.onnx.registry import NodeInfo
from graphkiln.ir import Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import require_rank, transposed
from graphkiln.ops.shape_rules import with_item


@microsoft("DynamicQuantizeLSTM")
@grouping("layer", Layer)
def quantized_lstm(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    node: NodeInfo,
    input_forget: int = 0,
    layer: Layer,
) -> list[Value | None]:
    """ONNX Runtime also rounds the input and each state to bytes, which only loses precision."""
    w, r = _lstm_weights(g, w, w_scale, w_zero), _lstm_weights(g, r, r_scale, r_zero)
    return lstm(g, x, w, r, b, lengths, h, c, peepholes, node=node, input_forget=input_forget, layer=layer)


def _lstm_weights(g: Builder, codes: Value, scale: Value, zero_point: Value) -> Value:
    """They come transposed, with a scale and a zero point for each direction, or for each of its columns."""
    _, depth, _ = require_rank(codes, 3, "the weights")

    def by_column(parameter: Value) -> Value:
        spread = parameter[:, None, None] if parameter.rank == 1 else parameter[:, None]
        return g.broadcast(spread, with_item(codes.shape, 1, 1))

    weights = dequantize(g, codes, by_column(scale), by_column(zero_point), block_size=g.assume(depth))
    return transposed(g, weights)


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    g: Builder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *parameters: Value | None,
    epsilon: float = 1e-12,
) -> list[Value]:
    """The parameters are a scale for each of the five tables, and then a zero point for each."""
    tables = words, positions, segments, gamma, beta
    if len(parameters) != 2 * len(tables):
        raise ModelError(f"expected {2 * len(tables)} scales and zero points, not {len(parameters)}")

    def decoded(position: int, table: Value) -> Value:
        scale, zero_point = parameters[position :: len(tables)]
        if scale is None:
            raise ModelError("a table has no scale")
        return dequantize(g, table, scale, zero_point)

    embeddings = decoded(0, words), decoded(1, positions), segments and decoded(2, segments)
    gamma, beta = decoded(3, gamma), decoded(4, beta)
    return embed_layer_norm(g, ids, segment_ids, *embeddings, gamma, beta, mask, epsilon=epsilon)
