"""Combines the rows of each segment. Vectors run along the last axis, or else down the rows.

for each segment, and each vector of columns:
    total = combine(x[row] for each of the segment's rows), or 0 if it has none
"""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import Node, dims
from graphkiln.ops.reductions import Combiner, identity_of
from graphkiln.ops.segments import SegmentReduce
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.maps.elementwise import cycles_per_vector
from graphkiln.targets.cpu.kernels.rows.reduction import reduce_line
from graphkiln.targets.cpu.kernels.segments.bounds import mean_length, segment_bounds
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer


@dataclass
class SegmentReduction(CpuRoutine):
    combine: Combiner

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (x, offsets), (result,) = kernel.operands, kernel.results
        if x.rank == 1:
            return self._down_rows(k, x, offsets, result)
        width = k.machine.lanes(x.dtype)
        grid = [*result.shape[:-1], dims.ceil_div(result.shape[-1], width)]
        for segment, *middle, vector in k.units(grid):
            begin, end = segment_bounds(k, offsets, segment)
            lanes = k.first_lanes(k.size(result.shape[-1]) - vector * width, width)
            total = k.variable(identity_of(self.combine, x.dtype), x.dtype, width)
            for row in k.range(begin, end):
                line = Line(k, [row, *middle, 0], x.rank - 1, x.expression)
                term = line.value(x.expression, vector * width, lanes)
                total.value = ELEMENTWISE[self.combine](total.value, term)
            place = k.address(result, [segment, *middle]) + vector * width
            place.store((begin < end).select(total.value, 0), lanes)
        return Work(dims.product(grid), 10 + mean_length(x.shape[0], grid[0]) * cycles_per_vector(x))

    def _down_rows(self, k: Writer, x: Formula, offsets: Formula, result: Formula) -> Work:
        (segments,), line = result.shape, Line(k, [0], 0, x.expression)
        any_length = dims.Symbol("length")
        for (segment,) in k.units([segments]):
            begin, end = segment_bounds(k, offsets, segment)
            total = reduce_line(k, self.combine, x.dtype, begin, end, any_length, line.reader(x.expression))
            k.address(result, [segment])[0] = (begin < end).select(total, 0)
        vectors = dims.ceil_div(mean_length(x.shape[0], segments), k.machine.lanes(x.dtype))
        return Work(segments, 20 + vectors * cycles_per_vector(x))


@lowers(SegmentReduce)
def _lower_segment_reduce(s: Scheduler, node: Node) -> Formula:
    x, offsets = node.inputs
    result = s.allocate(x.dtype, node.output.shape)
    s.launch(SegmentReduction(node.op.combine), [s[x], s.store(offsets)], result)
    return result
