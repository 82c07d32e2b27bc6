"""Folds per-channel scales and shifts, such as a batch normalisation, into the layer before them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Array, DType, Node, Value
from graphkiln.ops import Conv, ConvTranspose, MatMul
from graphkiln.passes.engine import Rewriter, rewrite
from graphkiln.passes.matching import either_order, operand_orders, operands_of

_LARGEST_SHIFT = 2.0**16  # adding and subtracting a huge number is a way to round, which must survive


class _Layer(NamedTuple):
    node: Node
    weights: Array
    bias: Array | None


def per_channel(constant: Value, layer: Node) -> Array | None:
    """The elements of a constant that varies only with the output channel of a layer."""
    channel = 1 if isinstance(layer.op, Conv | ConvTranspose) else constant.rank - 1
    fits = (1, layer.output.shape[channel])
    suits = all(dim in fits if axis == channel else dim == 1 for axis, dim in enumerate(constant.shape))
    return constant.data if suits else None


def _as_layer(g: Rewriter, value: Value) -> _Layer | None:
    """Narrow floats are left alone, since their weights would be rounded a second time."""
    if g.is_shared(value) or value.dtype not in (DType.FLOAT32, DType.FLOAT64):
        return None
    for product, *shifts in either_order(operands_of(value, "add")) or [(value,)]:
        node = product.producer
        if not isinstance(node.op, Conv | ConvTranspose | MatMul) or g.is_shared(product):
            continue
        weights, bias = node.inputs[1], per_channel(shifts[0], node) if shifts else None
        if weights.data is not None and weights.dtype is value.dtype and (bias is not None or not shifts):
            return _Layer(node, weights.data, bias)
    return None


def _layers_and_constants(g: Rewriter, node: Node) -> Iterator[tuple[Value, _Layer, Array]]:
    """Each operand that is a layer's result, where the other is a constant for each of its channels."""
    for x, constant in operand_orders(node):
        layer = _as_layer(g, x) if constant.data is not None else None
        if layer and (elements := per_channel(constant, layer.node)) is not None:
            yield x, layer, elements


@rewrite("mul", "div")
def fold_scale(g: Rewriter, node: Node) -> Value | None:
    divides = node.op.function == "div"
    for _, layer, scale in _layers_and_constants(g, node):
        if g.is_shared(layer.node.inputs[1]) or not np.isfinite(scale).all():
            continue
        try:
            with np.errstate(all="raise", under="ignore"):
                scale = 1 / scale if divides else scale
                weights = _scaled(layer, scale.ravel())
                bias = None if layer.bias is None else layer.bias * scale
        except FloatingPointError:
            continue
        product = g.emit(layer.node.op, layer.node.inputs[0], g.constant(weights))
        return product if bias is None else product + bias
    return None


def _scaled(layer: _Layer, scale: Array) -> Array:
    op, weights = layer.node.op, layer.weights
    if isinstance(op, ConvTranspose) and scale.size > 1:
        scale = scale.reshape(op.groups, -1).repeat(len(weights) // op.groups, axis=0)
    if not isinstance(op, MatMul):
        scale = scale.reshape(scale.shape + (1,) * (weights.ndim - scale.ndim))
    return weights * scale


@rewrite("add", "sub")
def fold_shift(g: Rewriter, node: Node) -> Value | None:
    subtracts = node.op.function == "sub"
    for x, layer, shift in _layers_and_constants(g, node):
        shift = -shift if subtracts else shift
        if layer.bias is None:
            return x + shift if subtracts else None
        if all((np.abs(part) <= _LARGEST_SHIFT).all() for part in (layer.bias, shift)):
            return layer.node.output + (layer.bias + shift)
    return None


RULES = (fold_scale, fold_shift)
