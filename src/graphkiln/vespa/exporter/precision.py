"""Finds where a ranking expression may not keep the precision of the model's own types."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphkiln import ops
from graphkiln.ir import DType, Graph, Node, Value
from graphkiln.ops.shape_rules import concrete

LARGEST_EXACT = 2**24

_MAGNITUDES: dict[str, Callable[..., float]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a,
    "fmod": min,
    "mod": lambda a, b: b,
    "not": lambda a: a + 1,
    "pow": lambda a, b: a ** min(b, 64),
    "shl": lambda a, b: a * 2 ** min(b, 64),
    "sign": lambda a: 1,
}


def precision_warnings(graph: Graph) -> list[str]:
    warnings = []
    if inexact := _inexact_integers(graph):
        listed = ", ".join(inexact[:4]) + (f" and {len(inexact) - 4} more" if len(inexact) > 4 else "")
        warnings.append(f"integers may pass 2^24, where float cells stop being exact, in {listed}")
    if narrow := {str(v.dtype) for node in graph.nodes for v in node.outputs if v.dtype.wide is not v.dtype}:
        types = " and ".join(sorted(narrow))
        warnings.append(f"{types} values are computed as floats, with no rounding between steps")
    return warnings


def _inexact_integers(graph: Graph) -> list[str]:
    """The places where an integer that matters first gets too large."""
    exact = _needed_exactly(graph)
    largest = {value: _limit(value.dtype) for value in graph.inputs}
    places = [f"input {v.name!r}" for v in graph.inputs if v in exact and largest[v] > LARGEST_EXACT]
    for node in graph.nodes:
        value, operands = node.output, [largest[each] for each in node.inputs]
        largest[value] = min(_magnitude(node, operands), _limit(value.dtype)) if value.dtype.is_integer else 1
        if value in exact and largest[value] > LARGEST_EXACT >= max(operands, default=0):
            places.append(node.origin[0] if node.origin else f"constant {value.name!r}")
    return list(dict.fromkeys(places))


def _needed_exactly(graph: Graph) -> set[Value]:
    """An index into a short axis is small or else invalid, and one that becomes a float is rounded anyway."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        op, is_needed = node.op, node.output in needed
        if isinstance(op, ops.Gather):
            needed.update(node.inputs[:1] if is_needed else ())
            needed.update(node.inputs[1:] if max(concrete(node.inputs[0].shape)) > LARGEST_EXACT else ())
        elif isinstance(op, ops.Cast) and not op.dtype.is_integer:
            needed.update(node.inputs if op.dtype is DType.FLOAT64 else ())
        elif is_needed or not (op.moves_data or isinstance(op, ops.Cast)):
            needed.update(node.inputs)
    return {value for value in needed if value.dtype.is_integer}


def _limit(dtype: DType) -> float:
    return max(map(abs, dtype.extremes)) if dtype.is_integer else 1


def _magnitude(node: Node, operands: list[float]) -> float:
    """A bound on a node's result, given bounds on its operands."""
    op, data = node.op, node.output.data
    if data is not None:
        return max(-int(data.min()), int(data.max())) if data.size else 0
    shape = concrete(node.inputs[0].shape)
    match op:
        case ops.Elementwise() if op.function in _MAGNITUDES:
            return _MAGNITUDES[op.function](*operands)
        case ops.Cast() if node.inputs[0].dtype.is_float:
            return LARGEST_EXACT if node.inputs[0].dtype.bits <= 32 else math.inf  # a float stays exact
        case ops.Gather():
            return operands[0]
        case ops.MatMul():
            return operands[0] * operands[1] * shape[-1]
        case ops.Reduce(combine="add"):
            return operands[0] * math.prod(shape[axis] for axis in op.axes)
        case ops.Reduce(combine="mul"):
            return operands[0] ** min(math.prod(shape[axis] for axis in op.axes), 64)
    return max(operands)
