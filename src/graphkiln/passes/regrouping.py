"""Undoes the reshapes that exporters put around an operator only to suit its ONNX form.

Group normalisation comes as an instance normalisation of `[batch, groups, -1]`, and a linear layer or an
old softmax as an operator on a matrix. On the original axes, they fuse with the work around them.
"""

from __future__ import annotations

from graphkiln.ir import Dim, Node, Op, Shape, Value, dims
from graphkiln.ops import Cast, Elementwise, MatMul, Normalize, Reshape, Softmax
from graphkiln.ops.quantisation import Dequantize
from graphkiln.passes.engine import Rewriter, rewrite
from graphkiln.passes.matching import input_of
from graphkiln.passes.views import axis_groups, reshape_operand, reshaped

_MAX_STEPS = 12  # of elementwise work between the operator and a reshape: enough to quantise and back


@rewrite(Reshape)
def compute_on_original_axes(g: Rewriter, node: Node) -> Value | None:
    merged = node.inputs[0].shape
    value, steps = _before_elementwise(g, node.inputs[0])
    core = value.producer
    if not isinstance(core.op, MatMul | Normalize | Softmax) or g.is_shared(value) or value.shape != merged:
        return None
    shape = _finest_shape(merged, node.op.shape)
    if shape is None or len(shape) <= len(merged) or (result := _on_axes(g, core, shape)) is None:
        return None
    return reshaped(g, _repeated(g, steps, result, merged), node.op.shape)


def _repeated(g: Rewriter, steps: list[Node], x: Value, merged: Shape) -> Value:
    """The same steps, on a tensor whose axes are split."""
    for step in reversed(steps):
        operands = (x if y.data is None else reshape_operand(g, y, merged, x.shape) for y in step.inputs)
        x = g.emit(step.op, *operands)
    return x


def _is_elementwise(op: Op) -> bool:
    return isinstance(op, Elementwise | Cast) or (isinstance(op, Dequantize) and op.block == 1)


def _before_elementwise(g: Rewriter, value: Value) -> tuple[Value, list[Node]]:
    """What a few unshared steps with constants make `value` from, and those steps, last first."""
    steps: list[Node] = []
    while _is_elementwise(value.producer.op) and not g.is_shared(value) and len(steps) < _MAX_STEPS:
        varying = {operand for operand in value.producer.inputs if operand.data is None}
        if len(varying) != 1:
            break
        steps.append(value.producer)
        (value,) = varying
    return value, steps


def _on_axes(g: Rewriter, node: Node, shape: Shape) -> Value | None:
    """What `node` computes, with the axes of its result split to `shape`."""
    x, op, merged = node.inputs[0], node.op, node.output.shape
    if isinstance(op, Normalize):
        x, steps = _before_elementwise(g, x)
        groups = axis_groups(merged, shape) or []
        axes = tuple(axis for old, new in groups if old[0] in op.axes for axis in new)
        if not axes or x.shape != merged or input_of(x, Reshape) is None:
            return None
        return g.emit(
            Normalize(axes, op.epsilon, op.centred), _repeated(g, steps, reshaped(g, x, shape), merged)
        )
    if input_of(x, Reshape) is None:
        return None
    original = x.producer.inputs[0].shape
    if shape[-1] != merged[-1] or x.shape[:-1] != merged[:-1] or original[: len(shape) - 1] != shape[:-1]:
        return None
    x = reshaped(g, x, (*shape[:-1], x.shape[-1]))
    if isinstance(op, Softmax):
        return g.emit(Softmax(len(shape) - 1), x) if op.axis == len(merged) - 1 else None
    weights = node.inputs[1]
    if dims.product(weights.shape[:-2]) != 1:
        return None
    return g.emit(op, x, reshaped(g, weights, (1,) * (len(shape) - 2) + weights.shape[-2:]))


def _finest_shape(a: Shape, b: Shape) -> Shape | None:
    """The shape that both come from by merging axes. It has the axes of size 1 that `b` has."""
    rest_a, rest_b = [dim for dim in reversed(a) if dim != 1], list(reversed(b))
    finest: list[Dim] = []
    while rest_b:
        if rest_b[-1] == 1:
            finest.append(rest_b.pop())
            continue
        if not rest_a or 0 in (rest_a[-1], rest_b[-1]):
            return None
        for whole, part in (rest_a, rest_b), (rest_b, rest_a):
            if (quotient := dims.exact_quotient(whole[-1], part[-1])) is not None:
                finest.append(part.pop())
                whole[-1:] = [] if quotient == 1 else [quotient]
                break
        else:
            return None
    return None if rest_a else tuple(finest)


RULES = (compute_on_original_axes,)
