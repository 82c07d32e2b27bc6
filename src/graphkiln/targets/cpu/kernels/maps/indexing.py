"""Scatter, and the positions of true elements.

scatter:     for each update, in order:  result[its indices] = combine(result[its indices], update)
compaction:  for each flag:  positions[found] = its position;  found += flag
"""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import DType, Node, Symbol, dims
from graphkiln.ops import NonZero, Scatter
from graphkiln.ops.shape_rules import common_shape
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.in_place import scatter_destination
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, Read
from graphkiln.targets.cpu.emit import SCALAR
from graphkiln.targets.cpu.emit.conversions import decode, encode
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.kernels.formula_vectors import Line, checked_index
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer, is_multiple


@dataclass
class ScatterInPlace(CpuRoutine):
    """Updates `[outer, *middle, inner]` go into `[outer, *indexed, inner]`, in order for each `outer`."""

    combine: str | None

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (updates, *indices), (result,) = kernel.operands, kernel.results
        outer, *middle, inner = updates.shape
        width, last = 1 if inner == 1 else k.machine.lanes(result.dtype), updates.rank - 1
        for (block,) in k.units([outer]):
            for position in k.positions(middle):
                line = Line(k, [block, *position, 0], last, *(x.expression for x in kernel.operands))
                chosen = [
                    checked_index(k, line.value(index.expression, 0, SCALAR), size, kernel.origin, SCALAR)
                    for index, size in zip(indices, result.shape[1:-1], strict=True)
                ]
                row = k.address(result, [block, *chosen])
                for column, lanes in k.sweep(0, k.size(inner), width, whole=is_multiple(inner, width)):
                    if self.combine is None:
                        raw = line.stored_form(updates.expression, column, lanes)
                    else:
                        old = decode((row + column).load(lanes), result.dtype)
                        update = line.value(updates.expression, column, lanes)
                        raw = encode(ELEMENTWISE[self.combine](old, update), result.dtype)
                    (row + column).store(raw, lanes)
        rows = dims.product(middle)
        return Work(outer, rows * (5 + dims.ceil_div(inner, width) * 4)).unless_empty(rows * inner)


@lowers(Scatter)
def _lower_scatter(s: Scheduler, node: Node) -> Formula:
    x, updates, *indices = node.inputs
    result = scatter_destination(s, node)
    start, end = node.op.axis, node.op.axis + len(indices)
    outer, inner = dims.product(x.shape[:start]), dims.product(x.shape[end:])
    shape = (outer, *common_shape(*(index.shape for index in indices)), inner)
    positions = [s[index].viewed((1, *index.shape, 1)).broadcast(shape) for index in indices]
    operands = [s.reshape(s[updates], shape), *positions]
    s.launch(ScatterInPlace(node.op.combine), operands, result.viewed((outer, *x.shape[start:end], inner)))
    return result


class Compaction(CpuRoutine):
    def write(self, k: Writer, kernel: Kernel) -> Work:
        (flags,), (positions, count) = kernel.operands, kernel.results
        found, line = k.variable(0), Line(k, [0], 0, flags.expression)
        for index in k.range(k.size(flags.shape[0])):
            k.start_of(positions)[found.value] = index
            found.value += line.value(flags.expression, index, SCALAR).to(DType.INT64)
        k.start_of(count)[0] = found.value
        return Work(1, 2 * flags.shape[0])


def counted(s: Scheduler, rows: Formula, count: Formula, symbol: Symbol) -> Formula:
    """The first rows of a buffer that has room for the most there could be."""
    s.steps.append(Read((symbol,), count))
    return rows.narrowed(0, 0, symbol)


@lowers(NonZero)
def _lower_non_zero(s: Scheduler, node: Node) -> Formula:
    flags = s.store(node.inputs[0])
    positions, count = s.allocate(DType.INT64, flags.shape), s.allocate(DType.INT64, (1,))
    s.launch(Compaction(), [flags], positions, count)
    return counted(s, positions, count, node.op.count)
