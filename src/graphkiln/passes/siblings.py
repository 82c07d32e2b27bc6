"""Merges the linear layers that read one tensor, such as those for queries, keys and values."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Array, Node, Value, dims
from graphkiln.ops import Cast, Elementwise, MatMul
from graphkiln.ops.quantisation import DequantizingMatMul
from graphkiln.passes.engine import Rewriter, rewrite
from graphkiln.passes.matching import input_of
from graphkiln.passes.weights import per_channel

_PRODUCTS = MatMul, DequantizingMatMul


class _Layer(NamedTuple):
    """A matmul of the graph being copied, with the bias that follows it."""

    product: Node
    parameters: list[Array]  # the weights, and any scales and zero points, with a column for each result
    bias: Array | None
    result: Value

    def bias_by_column(self) -> Array:
        elements = 0 if self.bias is None else self.bias.ravel()
        return np.full(self.result.shape[-1], elements, self.result.dtype.numpy)


@rewrite(*_PRODUCTS, "add")
def merge_sibling_layers(g: Rewriter, node: Node) -> Value | None:
    """Each layer's result becomes a slice of the merged one. No other rule may share this one's sweep."""
    if node.op is not g.original.op:
        return None
    products = [node.output] if isinstance(node.op, _PRODUCTS) else node.inputs
    sources = [g.original.output] if isinstance(node.op, _PRODUCTS) else g.original.inputs
    for product, source in zip(products, sources, strict=True):
        x, source_x = input_of(product, _PRODUCTS), input_of(source, _PRODUCTS)
        if x and source_x:
            if source_x not in g.memo:
                g.memo[source_x] = _merge_readers(g, source_x, x)
            return g.memo[source_x].get(g.original.output)
    return None


def _merge_readers(g: Rewriter, source_x: Value, x: Value) -> dict[Value, Value]:
    """What replaces the result of each layer that has siblings."""
    families = defaultdict(list)
    for reader in g.source_users[source_x]:
        if layer := _as_layer(g, reader):
            families[reader.op, tuple((x.dtype, x.shape[:-1]) for x in layer.parameters)].append(layer)
    slices = {}
    for (op, _), layers in families.items():
        if len(layers) == 1:
            continue
        g.origin = tuple(name for layer in layers for name in layer.product.origin)
        widths = [layer.parameters[0].shape[-1] for layer in layers]
        parameters = zip(*(layer.parameters for layer in layers), strict=True)
        constants = [g.constant(np.concatenate(parts, -1)) for parts in parameters]
        merged = g.emit(replace(op), x, *constants)  # a copy, so that the rule leaves it alone
        if any(layer.bias is not None for layer in layers):
            merged += np.concatenate([layer.bias_by_column() for layer in layers])
        start = 0
        for layer, width in zip(layers, widths, strict=True):
            slices[layer.result] = g.narrow(merged, -1, start, width)
            start += width
    return slices


def _as_layer(g: Rewriter, node: Node) -> _Layer | None:
    """None if merging would copy shared weights, or put a slice where it costs a pass over memory."""
    if not isinstance(node.op, _PRODUCTS):
        return None
    weights, result, bias = node.inputs[1], node.output, None
    if weights.data is None or g.source_reads[weights] > 1 or dims.product(weights.shape[:-2]) != 1:
        return None
    users = g.source_users[result]
    if g.source_reads[result] == len(users) == 1 and users[0].op == Elementwise("add"):
        for shift in users[0].inputs:
            if (elements := per_channel(shift, node)) is not None:
                result, bias = users[0].output, elements
    users = g.source_users[result]
    if g.source_reads[result] > len(users) or any(isinstance(user.op, Elementwise | Cast) for user in users):
        return None
    arrays = [x.data for x in node.inputs[1:] if x.data is not None]
    parameters = [np.broadcast_to(x, (*x.shape[:-1], weights.data.shape[-1])) for x in arrays]
    return _Layer(node, parameters, bias, result)


RULES = (merge_sibling_layers,)
