"""Sorts each segment with a heap, unless it is in order already, as labels that are grouped often are."""

from __future__ import annotations

from graphkiln.ir import DType, Node
from graphkiln.ops.segments import SegmentSort
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.cpu.emit import SCALAR
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.rows.heap import Heap, sort_key
from graphkiln.targets.cpu.kernels.segments.bounds import mean_length, segment_bounds
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_CYCLES_FOR_A_ROW = 100


class SegmentOrdering(CpuRoutine):
    def write(self, k: Writer, kernel: Kernel) -> Work:
        (x, offsets), (result, pairs) = kernel.operands, kernel.results
        segments, line = offsets.shape[0] - 1, Line(k, [0], 0, x.expression)
        for (segment,) in k.units([segments]):
            begin, end = segment_bounds(k, offsets, segment)
            heap, order = Heap(k, k.address(pairs, [begin])), k.start_of(result)
            previous, descends = k.variable(DType.INT64.extremes[0]), k.variable(False, DType.BOOL)
            for row in k.range(begin, end):
                key = sort_key(line.value(x.expression, row, SCALAR))
                heap[row - begin], order[row] = (key, row), row
                descends.value |= key < previous.value
                previous.value = key
            with k.if_(descends.value):
                heap.arrange(end - begin)
                for done in k.range(end - begin):
                    order[end - 1 - done] = heap.pop(end - begin - done)
        return Work(segments, _CYCLES_FOR_A_ROW * mean_length(x.shape[0], segments))


@lowers(SegmentSort)
def _lower_segment_sort(s: Scheduler, node: Node) -> Formula:
    x, offsets = node.inputs
    result, pairs = s.allocate(DType.INT64, x.shape), s.allocate(DType.INT64, (*x.shape, 2))
    s.launch(SegmentOrdering(), [s[x], s.store(offsets)], result, pairs)
    return result
