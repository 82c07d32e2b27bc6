"""Rewrites products of bytes for the matrix units, which take only signed ones and know no zero point."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from graphkiln.ir import DType, Graph, Node, Value, dims
from graphkiln.ops import Builder, Conv, MatMul
from graphkiln.ops.quantisation import BYTES, IntegerConv, integer_product, shifts
from graphkiln.passes.engine import rewrite


def _signed(g: Builder, x: Value) -> tuple[Value, int]:
    """As int8, and what was added to it on the way."""
    if x.dtype is DType.INT8:
        return x, 0
    if x.data is not None:
        return g.constant((x.data ^ 0x80).view(np.int8)), -128
    return g.cast(g.cast(x, DType.INT32) - 128, DType.INT8), -128


def _has_unsigned_bytes(node: Node) -> bool:
    types = {x.dtype for x in node.inputs}
    return node.output.dtype is DType.INT32 and DType.UINT8 in types and types.issubset(BYTES)


@rewrite(MatMul)
def multiply_signed_bytes(g: Builder, node: Node) -> Value | None:
    if not _has_unsigned_bytes(node):
        return None
    (a, a_zero), (b, b_zero) = (_signed(g, x) for x in node.inputs)
    return integer_product(g, a, b, g.constant(a_zero, DType.INT32), g.constant(b_zero, DType.INT32))


@rewrite(IntegerConv)
def convolve_signed_bytes(g: Builder, node: Node) -> Value | None:
    """The image is padded with its zero point, whose share of each sum is then the same at every pixel."""
    (x, weights, zero_point), window = node.inputs, node.op.window
    if (
        x.dtype not in BYTES
        or weights.dtype is not DType.INT8
        or weights.data is None
        or weights.shape[1] == 1
    ):
        return None
    x, moved = _signed(g, x)
    zero = g.constant(moved, DType.INT32)
    if shifts(zero_point):
        zero = zero + g.cast(g.reshape(zero_point, ()), DType.INT32)
    if not shifts(zero):
        return g.emit(Conv(window, node.op.groups, DType.INT32), x, weights)
    after = (dims.maximum(amount, 0) for amount in window.overhang(x.shape[2:]))
    padded = g.pad(x, (0, 0, *window.before), (0, 0, *after), g.cast(zero, DType.INT8))
    unpadded = replace(window, before=(0,) * window.rank)
    totals = weights.data.sum(tuple(range(1, weights.rank)), np.int32, keepdims=True).swapaxes(0, 1)
    return g.emit(Conv(unpadded, node.op.groups, DType.INT32), padded, weights) - zero * g.constant(totals)


def has_byte_products(graph: Graph) -> bool:
    return any(
        isinstance(node.op, IntegerConv) or (isinstance(node.op, MatMul) and _has_unsigned_bytes(node))
        for node in graph.walk()
    )


RULES = (multiply_signed_bytes, convolve_signed_bytes)
