"""Folds everything between an integer product and its quantised result into one `Rescale`.

The scales, the bias, a clipping activation and a residual sum become a multiply-add for each term. That moves
a rounding, so it is done only after an integer product, whose scaling has a rounding of its own.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphkiln.ir import Array, DType, Node, Value
from graphkiln.ops import Builder, Cast, Elementwise, MatMul
from graphkiln.ops.quantisation import BYTES, Dequantize, IntegerConv, Rescale
from graphkiln.passes.engine import Rewriter, rewrite
from graphkiln.passes.matching import either_order, function_of, input_of, operands_of, scaling, uniform

_MAX_EPILOGUE = 14
_MAX_TERMS = 3
_LARGEST_FACTOR = 2.0**60  # times an int32, it is still finite


class Rounding(NamedTuple):
    """`steps` is rounded, moved by `zero`, and clipped to an integer type."""

    steps: Value
    zero: int


def rounding_of(x: Value) -> Rounding | None:
    """What a tensor of integers is the quantised form of."""
    steps, (lowest, highest) = input_of(x, Cast), x.dtype.extremes
    for function, bound in [("min", highest), ("max", lowest)]:
        operands = operands_of(steps, function) if steps else ()
        steps = operands[0] if operands and uniform(operands[1]) == bound else None
    if steps is None:
        return None
    rounded, *shift = operands_of(steps, "add") or (steps,)
    zero = uniform(shift[0]) if shift else 0
    if function_of(rounded) != "round" or rounded.shape != x.shape or zero is None:
        return None
    is_zero_point = lowest <= zero <= highest and zero == int(zero)
    return Rounding(rounded.producer.inputs[0], int(zero)) if is_zero_point else None


class _Term(NamedTuple):
    x: Value
    factor: Array
    is_private: bool = False  # nothing but this sum reads it


class _Sum(NamedTuple):
    """Tensors of whole numbers, each with a constant factor, and a constant."""

    terms: list[_Term]
    shift: Array

    @property
    def constants(self) -> list[Array]:
        return [self.shift, *(term.factor for term in self.terms)]

    def scaled(self, factor: Array | float) -> _Sum:
        return _Sum([term._replace(factor=term.factor * factor) for term in self.terms], self.shift * factor)


@rewrite("div")
def requantise_by_multiplying(g: Builder, node: Node) -> Value | None:
    x, divisor = node.inputs
    scale = uniform(divisor) if x.dtype is DType.FLOAT32 and x.type == node.output.type else None
    is_moderate = scale is not None and 1 / _LARGEST_FACTOR < scale < _LARGEST_FACTOR
    return x * (1 / scale) if scale and is_moderate and _follows_integer_product(x) else None


@rewrite(Cast)
def fold_requantisation(g: Rewriter, node: Node) -> Value | None:
    dtype = node.output.dtype
    rounding = rounding_of(node.output) if dtype in BYTES else None
    if rounding is None or rounding.steps.dtype is not DType.FLOAT32:
        return None
    low, high = (end - rounding.zero for end in dtype.extremes)
    x, factor, low, high = _before_clipping(rounding.steps, low, high)
    if not _follows_integer_product(x) or (total := _as_sum(g, x, _MAX_EPILOGUE)) is None:
        return None
    total = _without_last_store(g, total.scaled(factor))
    if len(total.terms) > _MAX_TERMS or not all((np.abs(c) < _LARGEST_FACTOR).all() for c in total.constants):
        return None

    def constant(array: Array) -> Value:
        return g.constant(array.astype(np.float32).reshape(array.shape or (1,) * x.rank))

    operands = (part for term in total.terms for part in (term.x, constant(term.factor)))
    result = g.emit(Rescale(dtype, low, high, rounding.zero), constant(total.shift), *operands)
    return g.broadcast(result, node.output.shape)


def _before_clipping(x: Value, low: int, high: int) -> tuple[Value, float, int, int]:
    """`(y, factor, low, high)`, so that rounding and clipping `y * factor` does what that does to `x`."""
    factor = 1.0
    for _ in range(_MAX_EPILOGUE):
        function, scaled = function_of(x), scaling(x)
        bound = uniform(x.producer.inputs[1]) if function in ("max", "min") else None
        if scaled and scaled[1] > 0 and function == "mul":
            x, factor = scaled[0], factor * scaled[1]
        elif bound is not None and not np.isnan(bound):
            end = round(min(max(bound * factor, low), high))
            x, (low, high) = x.producer.inputs[0], (end, high) if function == "max" else (low, end)
        else:
            break
    return x, factor, low, high


def _as_sum(g: Rewriter, value: Value, depth: int) -> _Sum | None:
    op, operands = value.producer.op, value.producer.inputs
    if value.data is not None:
        return None if (shift := _vector(value)) is None else _Sum([], shift)
    if isinstance(op, Dequantize):
        scale, zero = uniform(operands[1]), uniform(operands[2])
        if scale is None or zero is None or operands[0].dtype not in BYTES:
            return None
        is_private = not (g.is_shared(value) or g.is_shared(operands[0]))
        return _Sum([_Term(operands[0], np.array(scale), is_private)], np.array(-zero * scale))
    if g.is_shared(value) or not depth:
        return None
    if isinstance(op, Cast) and operands[0].dtype in (DType.INT32, *BYTES):
        return _Sum([_Term(operands[0], np.array(1.0))], np.array(0.0))
    for x, constant in either_order(operands_of(value, "mul")):
        if (factor := _vector(constant)) is not None and (total := _as_sum(g, x, depth - 1)):
            return total.scaled(factor) if _has_one_axis(factor, *total.constants) else None
    if function_of(value) in ("add", "sub"):
        a, b = (_as_sum(g, operand, depth - 2) for operand in operands)
        if a and b and _has_one_axis(a.shift, b.shift):
            b = b.scaled(-1) if function_of(value) == "sub" else b
            return _Sum(a.terms + b.terms, a.shift + b.shift)
    return None


def _vector(value: Value) -> Array | None:
    """A finite constant that varies along one axis at most."""
    if value.data is None or not _has_one_axis(value.data) or not np.isfinite(value.data).all():
        return None
    return value.data.astype(np.float64)


def _has_one_axis(*arrays: Array) -> bool:
    return sum(size != 1 for size in np.broadcast_shapes(*(array.shape for array in arrays))) <= 1


def _without_last_store(g: Builder, total: _Sum) -> _Sum:
    """A sum can be the epilogue of one product. That one's own result is still rounded, but never stored."""
    if any(term.x.dtype is DType.INT32 for term in total.terms):
        return total
    for index, (x, factor, is_private) in enumerate(total.terms):
        if is_private and isinstance(op := x.producer.op, Rescale) and len(x.producer.inputs) == 3:
            steps = g.emit(Rescale(DType.FLOAT32, op.low, op.high), *x.producer.inputs)
            terms = [*total.terms[:index], _Term(steps, factor), *total.terms[index + 1 :]]
            return _Sum(terms, total.shift + factor * op.zero)
    return total


def _follows_integer_product(value: Value) -> bool:
    frontier = {value.producer}
    for _ in range(_MAX_EPILOGUE):
        if any(isinstance(n.op, MatMul | IntegerConv) and n.output.dtype is DType.INT32 for n in frontier):
            return True
        passing = (n for n in frontier if isinstance(n.op, Elementwise | Cast | Dequantize | Rescale))
        frontier = {operand.producer for node in passing for operand in node.inputs}
    return False


RULES = (requantise_by_multiplying, fold_requantisation)
