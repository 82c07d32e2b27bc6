"""The first few elements in sorted order.

    kept = the first 2 * count elements of the row, sorted, and cut to count
    for each later vector with an element that comes before the last of kept:
        add such elements to kept; when it has doubled, sort it and cut it again
    sort kept

So a whole sort is one radix sort, and picking a few costs little more than one comparison for each vector.
"""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import Dim, DType, Node, dims
from graphkiln.ops import Sort
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import inverse, with_innermost
from graphkiln.targets.cpu.emit import SCALAR, Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.rows.heap import narrow_sort_key
from graphkiln.targets.cpu.kernels.rows.radix_sort import sort_pairs
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_MAX_SCRATCH_PAIRS = 1024  # up to here, a thread keeps all its rows' pairs in one place, in its first cache


@dataclass
class Selection(CpuRoutine):
    """Its second result is room for each row's pairs, and is empty if the thread's scratch will do."""

    descending: bool

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (x,), (result, room) = kernel.operands, kernel.results
        *outer, count = result.shape
        scratch = k.scratch(4 * _MAX_SCRATCH_PAIRS, DType.INT64)
        capacity = k.size(_capacity(x, count, k.machine))
        for position in k.units(outer):
            is_small = k.number(capacity) <= _MAX_SCRATCH_PAIRS
            pairs = k.pointer(is_small.select(scratch.address, k.address(room, position).address))
            self._select(k, x, position, k.size(count), pairs, pairs + 2 * capacity)
            for place in k.range(k.size(count)):
                k.address(result, position)[place] = pairs[2 * place + 1]
        return Work(dims.product(outer), x.shape[-1] + 60 * count).unless_empty(count)

    def _select(
        self, k: Writer, x: Formula, position: list[Int], count: Int, pairs: Pointer, spare: Pointer
    ) -> None:
        line, length = Line(k, [*position, 0], len(position), x.expression), k.size(x.shape[-1])
        width, first = k.machine.lanes(x.dtype), k.minimum(2 * count, length)

        def key(index: Int, lanes: Lanes = SCALAR) -> Val:
            ascending = narrow_sort_key(line.value(x.expression, index, lanes))
            return ~ascending if self.descending else ascending

        for index in k.range(first):
            pairs[2 * index], pairs[2 * index + 1] = key(index).to(DType.INT64), index
        sort_pairs(k, pairs, spare, first)
        kept, keys = k.variable(count), k.stack(width)
        for start, lanes in k.sweep(first, length, width):
            vector, last = key(start, lanes), pairs[2 * count - 2]
            with k.if_((vector < last.to(vector.dtype)).any()):
                keys.store(vector.to(DType.INT64))
                for lane in k.range(k.minimum(length - start, width)):  # with no branch to mispredict
                    pairs[2 * kept.value], pairs[2 * kept.value + 1] = keys[lane], start + lane
                    kept.value += (keys[lane] < last).to(DType.INT64)
                with k.if_(kept.value >= 2 * count):
                    sort_pairs(k, pairs, spare, kept.value)
                    kept.value = count
        with k.if_(kept.value > count):
            sort_pairs(k, pairs, spare, kept.value)


def _capacity(x: Formula, count: Dim, machine: Machine) -> Dim:
    """The most pairs that a row ever keeps."""
    return dims.minimum(2 * count + machine.lanes(x.dtype), x.shape[-1])


@lowers(Sort)
def _lower_sort(s: Scheduler, node: Node) -> Formula:
    x, axis = s.store(node.inputs[0]), node.op.axis
    order = with_innermost(range(x.rank), axis)
    x = x.transposed(order)
    shape = (*x.shape[:-1], node.op.count)
    result = s.allocate(DType.INT64, shape)
    capacity = _capacity(x, node.op.count, s.target.machine)
    room = s.allocate(DType.INT64, (*shape[:-1], 4 * capacity * dims.less(_MAX_SCRATCH_PAIRS, capacity)))
    s.launch(Selection(node.op.descending), [x], result, room)
    return result.transposed(inverse(order))
