"""Numbers the rows of a padded batch that a run keeps. It takes a few cycles for each, on one thread.

for each sequence:
    find its last needed position, or take the first if it needs none
    for each position that is kept:  give it the next row, and note that both ways
"""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import DType, Node, dims
from graphkiln.ops.packing import COUNT, START, NumberRows
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.cpu.emit import SCALAR, Int
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer


@dataclass
class Numbering(CpuRoutine):
    as_prefix: bool

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (needed,), (total, spans, sources, numbers, order) = kernel.operands, kernel.results
        batch, length = map(k.size, needed.shape)

        def put(tensor: Formula, position: list[Int], value: Int) -> None:
            k.address(tensor, position)[0] = value

        row = k.variable(0)
        for sequence in k.range(batch):
            start, last = row.value, k.variable(0)
            for position in k.range(length):
                line = Line(k, [sequence, position], 1, needed.expression)
                flag = line.value(needed.expression, position, SCALAR)
                put(numbers, [sequence, position], flag.to(DType.INT64))  # until the next loop
                last.value = flag.select(position, last.value)
            for position in k.range(length):
                is_kept = last.value >= position
                if not self.as_prefix:
                    is_kept = k.address(numbers, [sequence, position])[0].ne(0) | last.value.eq(position)
                put(numbers, [sequence, position], is_kept.select(row.value, start))
                put(order, [sequence, position], 0)
                with k.if_(is_kept):
                    put(order, [sequence, row.value - start], position)
                    put(sources, [0, row.value], sequence)
                    put(sources, [1, row.value], position)
                    row.value += 1
            put(spans, [sequence, START], start)
            put(spans, [sequence, COUNT], row.value - start)
        put(total, [0], row.value)
        for spare in k.range(row.value, k.size(sources.shape[1])):
            put(sources, [0, spare], 0)
            put(sources, [1, spare], 0)
        return Work(1, 4 * dims.product(needed.shape))


@lowers(NumberRows)
def _lower_numbering(s: Scheduler, node: Node) -> list[Formula]:
    results = [s.allocate(DType.INT64, x.shape) for x in node.outputs]
    s.launch(Numbering(node.op.as_prefix), [s[node.inputs[0]]], *results)
    return results
