"""Recognises products of dequantised tensors, so that their operands stay narrow.

It runs after the other rules, which see a `Dequantize` as opaque, and only for a target that gains by it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from graphkiln.ir import DType, Graph, Node, Value, dims
from graphkiln.ir.float_formats import FLOAT8S
from graphkiln.ops import (
    Builder,
    Cast,
    Conv,
    Gather,
    MatMul,
    Pad,
    Pool,
    Reshape,
    Transpose,
    View,
)
from graphkiln.ops.quantisation import (
    BYTES,
    Dequantize,
    DequantizingMatMul,
    IntegerConv,
    centred_weights,
    integer_product,
    shifts,
)
from graphkiln.passes.engine import rewrite
from graphkiln.passes.matching import scaling, uniform
from graphkiln.passes.padding import fold_padding
from graphkiln.passes.requantisation import rounding_of
from graphkiln.passes.tables import tabulate
from graphkiln.passes.views import axis_groups

_MAX_VIEWS = 6
_MAX_EXACT_DEPTH = 2**31 // 255**2  # a longer sum could wrap, where the model's floats would not


class _Quantised(NamedTuple):
    op: Dequantize
    x: Value
    scale: Value
    zero: Value

    def varies_only_along(self, *axes: int) -> bool:
        allowed = {axis % self.x.rank for axis in axes}
        sizes = (pair for parameter in (self.scale, self.zero) for pair in enumerate(parameter.shape))
        return all(size == 1 or axis in allowed for axis, size in sizes)

    def is_uniform_but_for(self, *axes: int) -> bool:
        """Whether its parameters broadcast, and so can be applied to a result that keeps these axes."""
        return self.varies_only_along(*axes) and (self.op.block == 1 or self.varies_only_along())

    @property
    def is_constant(self) -> bool:
        return all(part.data is not None for part in (self.x, self.scale, self.zero))

    @property
    def is_scaled_float8(self) -> bool:
        return self.x.dtype in FLOAT8S and not shifts(self.zero)


def _quantised(g: Builder, value: Value, views: int = _MAX_VIEWS) -> _Quantised | None:
    """The codes that a value is dequantised from, with any views between applied to them."""
    op, inputs = value.producer.op, value.producer.inputs
    if isinstance(op, Dequantize):
        return _Quantised(op, *inputs) if op.dtype.wide is DType.FLOAT32 else None
    if not (isinstance(op, View) and views and (inner := _quantised(g, inputs[0], views - 1))):
        return None
    parameters, axis = [inner.scale, inner.zero], inner.op.axis
    if inner.varies_only_along():
        parameters = [g.reshape(parameter, (1,) * value.rank) for parameter in parameters]
        return _Quantised(Dequantize(inner.op.dtype), g.emit(op, inner.x), *parameters)
    if isinstance(op, Transpose):
        parameters, axis = [g.transpose(p, op.order) for p in parameters], op.order.index(axis)
    elif isinstance(op, Reshape) and (moves := _moved_axes(inner.x, value)) is not None:
        shapes = ([p.shape[moves[n]] if n in moves else 1 for n in range(value.rank)] for p in parameters)
        parameters = [g.reshape(p, shape) for p, shape in zip(parameters, shapes, strict=True)]
        if (kept := next((new for new, old in moves.items() if old == axis), None)) is None:
            return _Quantised(Dequantize(inner.op.dtype), g.emit(op, inner.x), *parameters)
        axis = kept
    else:
        return None
    return _Quantised(replace(inner.op, axis=axis), g.emit(op, inner.x), *parameters)


def _moved_axes(before: Value, after: Value) -> dict[int, int] | None:
    """The old axis for each new one, if a reshape only adds or drops axes of size 1."""
    groups = axis_groups(before.shape, after.shape)
    if groups is None or any(len(old) + len(new) > 2 for old, new in groups):
        return None
    return {new[0]: old[0] for old, new in groups}


def _scaled(g: Builder, sums: Value, node: Node, *scales: Value) -> Value:
    first, *others = (g.cast(scale, DType.FLOAT32) for scale in scales)
    return g.cast(g.cast(sums, DType.FLOAT32) * (first * others[0] if others else first), node.output.dtype)


@rewrite(MatMul)
def multiply_integers(g: Builder, node: Node) -> Value | None:
    a, b = (_quantised(g, operand) for operand in node.inputs)
    if not (a and b and a.x.dtype in BYTES and b.x.dtype in BYTES):
        return None
    if not (a.is_uniform_but_for(-2) and b.is_uniform_but_for(-1)):
        return None
    if not dims.known_le(a.x.shape[-1], _MAX_EXACT_DEPTH):
        return None
    return _scaled(g, integer_product(g, a.x, b.x, a.zero, b.zero), node, a.scale, b.scale)


@rewrite(MatMul, Conv)
def multiply_float8(g: Builder, node: Node) -> Value | None:
    """The scales move to the result, so a product reads the bytes as they are."""
    (a, b), is_conv = (_quantised(g, operand) for operand in node.inputs), isinstance(node.op, Conv)
    if not (b and b.is_scaled_float8 and b.is_uniform_but_for(0 if is_conv else -1)):
        return None
    if node.output.dtype.wide is not DType.FLOAT32:
        return None
    op, scale = replace(node.op, dtype=DType.FLOAT32), g.move_axis(b.scale, 0, 1) if is_conv else b.scale
    if a and a.is_scaled_float8 and a.is_uniform_but_for(0 if is_conv else -2):
        return _scaled(g, g.emit(op, a.x, b.x), node, a.scale, scale)
    return _scaled(g, g.emit(op, node.inputs[0], b.x), node, scale)


@rewrite(MatMul)
def keep_weights_narrow(g: Builder, node: Node) -> Value | None:
    a, b = node.inputs[0], _quantised(g, node.inputs[1])
    if not (b and b.is_constant and b.x.dtype.is_integer and node.output.dtype.wide is DType.FLOAT32):
        return None
    depth = b.x.shape[-2]
    if not isinstance(depth, int) or dims.product(b.x.shape[:-2]) != 1 or b.x.tensor.size == 0:
        return None
    if b.is_uniform_but_for(-1):
        block = depth
    elif b.op.axis == b.x.rank - 2 and b.op.block > 1:
        block = min(b.op.block, depth)
    else:
        return None
    matrices = (g.reshape(part, part.shape[-2:]) for part in (b.x, b.scale, b.zero))
    return g.cast(g.emit(DequantizingMatMul(block, b.op.operand_bits), a, *matrices), node.output.dtype)


@rewrite(Conv)
def convolve_integers(g: Builder, node: Node) -> Value | None:
    x, weights = (_quantised(g, operand) for operand in node.inputs)
    if not (weights and weights.is_constant and weights.x.dtype.is_integer and weights.is_uniform_but_for(0)):
        return None
    steps, scale = centred_weights(g, weights.x, weights.zero), g.move_axis(weights.scale, 0, 1)
    is_exact = dims.known_le(dims.product(steps.shape[1:]), _MAX_EXACT_DEPTH)
    if x and x.x.dtype in BYTES and x.varies_only_along() and is_exact:
        sums = g.emit(IntegerConv(node.op.window, node.op.groups), x.x, steps, x.zero)
        return _scaled(g, sums, node, x.scale, scale)
    return _scaled(g, g.emit(replace(node.op, dtype=DType.FLOAT32), node.inputs[0], steps), node, scale)


@rewrite(MatMul, Conv)
def widen_weights_in_registers(g: Builder, node: Node) -> Value | None:
    weights = _before_widening(g, node.inputs[1])
    return weights and g.emit(node.op, node.inputs[0], weights)


def _before_widening(g: Builder, value: Value, views: int = _MAX_VIEWS) -> Value | None:
    node = value.producer
    if isinstance(node.op, View) and views and (narrow := _before_widening(g, node.inputs[0], views - 1)):
        return g.emit(node.op, narrow)
    return node.inputs[0] if _widens_weights(node) else None


def _widens_weights(node: Node) -> bool:
    if not isinstance(node.op, Cast) or node.op.dtype is not DType.FLOAT32:
        return False
    return node.inputs[0].data is not None and node.inputs[0].dtype.wide is DType.FLOAT32


@rewrite(Gather)
def gather_before_dequantising(g: Builder, node: Node) -> Value | None:
    source, *indices = node.inputs
    table = _quantised(g, source)
    if not table or len(indices) > 1 or (table.op.block > 1 and table.op.axis == node.op.axis):
        return None
    (index,), axis = indices, node.op.axis

    def rows(part: Value) -> Value:
        if part is table.x or part.shape[axis] != 1:
            return g.emit(node.op, part, index)
        return g.reshape(part, (*part.shape[:axis], *(1,) * index.rank, *part.shape[axis + 1 :]))

    moved = table.op.axis + (index.rank - 1) * (table.op.axis > axis)
    return g.emit(replace(table.op, axis=moved), rows(table.x), rows(table.scale), rows(table.zero))


@rewrite(Pool)
def pool_before_dequantising(g: Builder, node: Node) -> Value | None:
    x = _quantised(g, node.inputs[0]) if node.op.combine == "max" else None
    if not (x and x.x.dtype in BYTES and x.varies_only_along() and (uniform(x.scale) or 0) > 0):
        return None
    return g.emit(x.op, g.emit(node.op, x.x), x.scale, x.zero)


@rewrite(Dequantize)
def skip_requantising(g: Builder, node: Node) -> Value | None:
    """Quantisers round again after a view, a pad or a max pool, with parameters that change nothing."""
    x, scale, zero = node.inputs[0], uniform(node.inputs[1]), uniform(node.inputs[2])
    rounded = _before_rounding(x, scale, zero) if scale and zero is not None else None
    if rounded is None or rounded.type != node.output.type or rounded.dtype is not DType.FLOAT32:
        return None
    source = rounded.producer
    for _ in range(_MAX_VIEWS):
        if isinstance(source.op, View) or (isinstance(source.op, Pad) and uniform(source.inputs[1]) == 0):
            source = source.inputs[0].producer
    if not isinstance(source.op, Dequantize) or source.inputs[0].dtype is not x.dtype:
        return None
    return rounded if [*map(uniform, source.inputs[1:])] == [scale, zero] else None


def _before_rounding(x: Value, scale: float, zero: int) -> Value | None:
    """What `x` is the quantised form of, with these parameters."""
    rounding = rounding_of(x)
    scaled = scaling(rounding.steps) if rounding and rounding.zero == zero else None
    return scaled[0] if scaled and math.isclose(scaled[1] * scale, 1, rel_tol=1e-6) else None


def is_quantised(graph: Graph) -> bool:
    """Whether the rules could find anything, and so are worth a sweep."""
    return any(
        isinstance(node.op, Dequantize)
        or _widens_weights(node)
        or any(map(is_quantised, node.subgraphs.values()))
        for node in graph.nodes
    )


RULES = (
    skip_requantising,
    fold_padding,
    multiply_integers,
    multiply_float8,
    keep_weights_narrow,
    convolve_integers,
    widen_weights_in_registers,
    gather_before_dequantising,
    pool_before_dequantising,
    tabulate,
)
