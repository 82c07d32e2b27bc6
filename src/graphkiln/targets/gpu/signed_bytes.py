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
    """The image is padded with its zero point, whose share of each sum is then the same at every pixel.

    Weights that span a byte's range elsewhere are moved into int8's, and the windows' sums make up for it.
    """
    (x, weights, zero_point), window, groups = node.inputs, node.op.window, node.op.groups
    is_depthwise = weights.shape[1] == 1 and groups > 1
    if x.dtype not in BYTES or weights.data is None or not weights.data.size or is_depthwise:
        return None
    steps, inner = weights.data.astype(np.int32), tuple(range(1, weights.rank))
    moves = np.clip(0, steps.max(inner, keepdims=True) - 127, steps.min(inner, keepdims=True) + 128)
    if np.max(steps - moves) > 127 or (moves.any() and groups > 1):
        return None
    x, moved = _signed(g, x)
    zero = g.constant(moved, DType.INT32)
    if shifts(zero_point):
        zero = zero + g.cast(g.reshape(zero_point, ()), DType.INT32)
    if shifts(zero):
        after = (dims.maximum(amount, 0) for amount in window.overhang(x.shape[2:]))
        x = g.pad(x, (0, 0, *window.before), (0, 0, *after), g.cast(zero, DType.INT8))
        window = replace(window, before=(0,) * window.rank)
    convolution = Conv(window, groups, DType.INT32)
    y = g.emit(convolution, x, g.constant((steps - moves).astype(np.int8)))
    if moves.any():
        sums = g.emit(convolution, x, g.constant(np.ones_like(steps[:1], np.int8)))
        y = y + sums * g.constant(moves.swapaxes(0, 1), DType.INT32)
    totals = steps.sum(inner, np.int32, keepdims=True).swapaxes(0, 1)
    return y - zero * g.constant(totals) if shifts(zero) else y


def has_byte_products(graph: Graph) -> bool:
    return any(
        isinstance(node.op, IntegerConv) or (isinstance(node.op, MatMul) and _has_unsigned_bytes(node))
        for node in graph.walk()
    )


RULES = (multiply_signed_bytes, convolve_signed_bytes)
