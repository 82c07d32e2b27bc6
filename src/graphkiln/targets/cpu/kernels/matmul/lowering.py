"""How a matrix product becomes kernels."""

from __future__ import annotations

from graphkiln.ir import DType, Node, Shape, Value, dims
from graphkiln.ops import MatMul, Reshape
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.strides import order_of
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.matmul.floats import float_product
from graphkiln.targets.cpu.kernels.matmul.integers import SMALL_INTEGERS, integer_operand
from graphkiln.targets.cpu.kernels.matmul.packing import Panels, lengthened, pack
from graphkiln.targets.cpu.kernels.matmul.plan import MOST_NARROW_ROWS
from graphkiln.targets.cpu.kernels.matmul.product import Product, against
from graphkiln.targets.cpu.kernels.matmul.row_conversion import converted_lone_row, converted_rows
from graphkiln.targets.cpu.kernels.matmul.thin import unless_thin
from graphkiln.targets.cpu.kernels.rows.reduction import reduced
from graphkiln.targets.cpu.kernels.writer import is_multiple


@lowers(MatMul)
@unless_thin
def _lower_matmul(s: Scheduler, node: Node) -> Formula:
    (a, b), shape, dtype = node.inputs, node.output.shape, node.output.dtype
    wide, may_round = dtype.wide, node not in s.target.unrounded
    if a.shape[-1] == 0:
        return Formula.filled(shape, 0, dtype)
    if shape[-1] == 1 or (shape[-2] == 1 and s[b].array() is None and b.shape[:-2] == shape[:-2]):
        # Each element of one operand is used once, so packing it would cost as much as the product.
        left = s.store(a).viewed((*a.shape, 1)).cast(wide)
        right = s.store(b).viewed((*b.shape[:-2], 1, *b.shape[-2:])).cast(wide)
        return reduced(s, "add", apply("mul", left, right), [a.rank - 1]).viewed(shape).cast(dtype)
    if wide is DType.INT32 and {a.dtype, b.dtype} <= SMALL_INTEGERS:
        return _integer_matmul(s, a, b, shape)
    left, right = _flattened_in_place(s, node) or (s.contiguous(a, -1, wide), s[b])
    product = float_product(s, wide, right, dims.product(shape[:-1]), shape[-1], may_round=may_round)
    left = product.left(s, left)
    return multiplied(s, left, pack(s, product.right, product.microkernel), shape).cast(dtype)


def multiplied(
    s: Scheduler, left: Formula, panels: Panels, shape: Shape, lone: Microkernel | None = None
) -> Formula:
    *batch, count, depth, width = panels.formula.shape
    per_row = panels.formula.viewed((*batch, 1, count, depth, width))
    result = s.allocate(panels.microkernel.dtype, shape)
    rows = dims.product(shape[:-1])
    operands = [left.broadcast((*shape[:-1], left.shape[-1])), against(per_row, shape[:-1])]
    if (wide := panels.microkernel.widened) and wide.converts_rows:
        operands.append(converted_rows(s, operands[0], wide, dims.less(MOST_NARROW_ROWS, rows)))
    if lone:
        operands.append(converted_lone_row(s, left, rows, lone))
    s.launch(Product(panels.microkernel, rows, lone=lone), operands, result)
    return result


def _integer_matmul(s: Scheduler, a: Value, b: Value, shape: Shape) -> Formula:
    operand = integer_operand(s, a, s[b], dims.product(shape[:-1]))
    step = operand.microkernel.elements
    left = operand.stored(s, -1) if is_multiple(a.shape[-1], step) else operand.x
    left, right = lengthened(s, left, -1, step), lengthened(s, s[b], -2, step)
    return operand.corrected(multiplied(s, left, pack(s, right, operand.microkernel), shape), s[b], [-2])


def _flattened_in_place(s: Scheduler, node: Node) -> tuple[Formula, Formula] | None:
    """Where the left operand flattens a channels-last tensor, reorder the weights' rows in place of it."""
    a, b = node.inputs
    if not isinstance(a.producer.op, Reshape) or not s.is_settled(tensor := a.producer.inputs[0]):
        return None
    source, kept = s[tensor], a.rank - 1
    if s[b].array() is None or a.dtype is not node.output.dtype.wide or not source.is_stored:
        return None
    if source.shape[:kept] != a.shape[:-1] or not all(isinstance(n, int) for n in source.shape[kept:]):
        return None
    order = [*range(kept), *(kept + axis for axis in order_of(source.strides[kept:]))]
    left = source.transposed(order).reshaped(a.shape)
    if left is None or not left.is_contiguous_along(-1) or order == sorted(order):
        return None
    split = s[b].viewed((*b.shape[:-2], *source.shape[kept:], b.shape[-1]))
    moved = split.transposed([*range(kept - 1), *(axis - 1 for axis in order[kept:]), split.rank - 1])
    return left, s.reshape(moved, b.shape)
