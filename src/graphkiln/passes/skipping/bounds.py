"""Bounds queries and keys for any input, from the weights that lie between them and a normalisation."""

from __future__ import annotations

import math

import numpy as np

from graphkiln.ir import Array, Value, dims
from graphkiln.ops import Broadcast, Cast, MatMul, Normalize, Reshape, Slice, Transpose
from graphkiln.passes.matching import function_of, operand_orders

_MAX_STEPS = 16
_ROUNDING = 1.02  # covers that of every step, even in bfloat16


class RowNorms:
    def __init__(self) -> None:
        self._products: dict[tuple[Value, int], Array] = {}  # queries and keys often come from one

    def bound(self, x: Value) -> float:
        """Of the length of a vector along the last axis. Infinite if there is no proof."""
        width = x.shape[-1]
        if not isinstance(width, int) or not width:
            return math.inf
        return _ROUNDING * float(np.nan_to_num(self._blocks(x, width, _MAX_STEPS).max(), nan=math.inf))

    def _blocks(self, x: Value, width: int, steps: int) -> Array:
        """A bound for each block of `width` elements along the last axis, or one for them all."""
        node, op, unknown = x.producer, x.producer.op, np.array([math.inf])
        if not steps or not x.dtype.is_float or not isinstance(size := x.shape[-1], int):
            return unknown
        if x.data is not None and x.data.size and (size == 1 or size % width == 0):
            rows = np.broadcast_to(x.data.reshape(-1, size), (x.data.size // size, max(size, width)))
            return np.linalg.norm(rows.astype(np.float64).reshape(len(rows), -1, width), axis=-1).max(0)
        if size % width or not size:
            return unknown

        def of(operand: Value) -> Array:
            return self._blocks(operand, width, steps - 1)

        match op:
            case Cast() | Broadcast():
                return of(node.inputs[0])
            case Transpose() if op.order[-1] == x.rank - 1:
                return of(node.inputs[0])
            case Reshape() if node.inputs[0].rank:
                return of(node.inputs[0]).max(keepdims=True) if node.inputs[0].shape[-1] != 1 else unknown
            case Slice(starts=(*_, int(start))) if op.steps[-1] == 1 and start % width == 0:
                whole = of(node.inputs[0])
                return whole if len(whole) == 1 else whole[start // width : (start + size) // width]
            case MatMul():
                if (x, width) not in self._products:
                    self._products[x, width] = _product_blocks(node.inputs[0], node.inputs[1], width)
                return self._products[x, width]
        if function_of(x) in ("add", "mul"):
            for other, constant in operand_orders(node):
                if constant.data is not None and function_of(x) == "add":
                    return of(other) + of(constant)
                if constant.data is not None:
                    return of(other) * float(np.abs(constant.data).max())
        return unknown


def _product_blocks(x: Value, weights: Value, width: int) -> Array:
    """A normalised row is at most `sqrt(depth)` long. A block stretches it by its largest singular value."""
    affine = _after_normalisation(x, _MAX_STEPS)
    if affine is None or weights.data is None or dims.product(weights.shape[:-2]) != 1:
        return np.array([math.inf])
    depth = weights.data.shape[-2]
    scale, shift = (np.broadcast_to(part, depth) for part in affine)
    blocks = weights.data.reshape(depth, -1, width).astype(np.float32, copy=False).swapaxes(0, 1)
    with np.errstate(all="ignore"):
        scaled = blocks * scale[:, None]
        squares, moved = scaled.swapaxes(1, 2) @ scaled, np.linalg.norm(shift @ blocks, axis=-1)
    if not np.isfinite(squares).all():
        return np.array([math.inf])
    return np.sqrt(depth * np.abs(np.linalg.eigvalsh(squares)[:, -1])) + moved


def _after_normalisation(x: Value, steps: int) -> tuple[Array, Array] | None:
    """`(scale, shift)` by feature, if each row of `x` is a normalised one times the first plus the second."""
    node, op = x.producer, x.producer.op
    if isinstance(op, Normalize) and op.axes == (x.rank - 1,) and op.epsilon >= 0:
        return np.ones(1, np.float32), np.zeros(1, np.float32)
    if not steps or not x.dtype.is_float:
        return None
    keeps_rows = (
        isinstance(op, Cast | Reshape)
        or (isinstance(op, Slice) and op.steps[-1] == 1)
        or (isinstance(op, Transpose) and op.order[-1] == x.rank - 1)
    )
    if keeps_rows and node.inputs[0].shape[-1:] == x.shape[-1:]:
        return _after_normalisation(node.inputs[0], steps - 1)
    for other, constant in operand_orders(node) if function_of(x) in ("add", "mul") else ():
        if constant.data is None or constant.data.size != constant.shape[-1] or other.shape != x.shape:
            continue
        if affine := _after_normalisation(other, steps - 1):
            (scale, shift), numbers = affine, constant.data.ravel().astype(np.float32)
            return (scale, shift + numbers) if function_of(x) == "add" else (scale * numbers, shift * numbers)
    return None
