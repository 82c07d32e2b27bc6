"""The first few elements in sorted order."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import DType, Node, dims
from graphkiln.ops import Sort
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import inverse
from graphkiln.targets.cpu.emit import SCALAR, Int, Lanes, Val
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.rows.heap import Heap, sort_key
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer


@dataclass
class Selection(CpuRoutine):
    """A heap keeps the best so far with the worst of them on top, so most vectors need one comparison."""

    descending: bool

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (x,), (result, pairs) = kernel.operands, kernel.results
        *outer, count = result.shape
        kept, length, width = k.size(count), k.size(x.shape[-1]), k.machine.lanes(DType.INT64)

        def key(line: Line, index: Int, lanes: Lanes = SCALAR) -> Val:
            ascending = sort_key(line.value(x.expression, index, lanes))
            return ~ascending if self.descending else ascending

        for position in k.units(outer):
            line = Line(k, [*position, 0], len(outer), x.expression)
            heap = Heap(k, k.address(pairs, position))
            for index in k.range(kept):
                heap[index] = key(line, index), index
            heap.arrange(kept)
            for start in k.range(kept, length, width):
                with k.if_((key(line, start, k.first_lanes(length - start, width)) < heap[0][0]).any()):
                    for index in k.range(start, k.minimum(start + width, length)):
                        with k.if_(key(line, index) < heap[0][0]):
                            heap.replace_top(kept, key(line, index), index)
            for done in k.range(kept):
                k.address(result, position)[kept - 1 - done] = heap.pop(kept - done)
        return Work(dims.product(outer), x.shape[-1] + 100 * count).unless_empty(count)


@lowers(Sort)
def _lower_sort(s: Scheduler, node: Node) -> Formula:
    x, axis = s.store(node.inputs[0]), node.op.axis
    order = [*(other for other in range(x.rank) if other != axis), axis]
    x = x.transposed(order)
    shape = (*x.shape[:-1], node.op.count)
    result = s.allocate(DType.INT64, shape)
    s.launch(Selection(node.op.descending), [x], result, s.allocate(DType.INT64, (*shape, 2)))
    return result.transposed(inverse(order))
