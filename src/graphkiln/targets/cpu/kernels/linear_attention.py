"""Linear attention as one kernel.

The columns of a state never mix. So a unit is a strip of one head's columns, which stays in the first cache
while all the tokens pass through it:

    for each token:
        change = rate * (value - (key * decay) @ strip)        a rule that does not correct takes the value
        strip = strip * decay + outer(key, change)
        answer = query @ strip
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.ir import Node, dims
from graphkiln.ops.linear_attention import LinearAttention
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_VECTORS_IN_STRIP = 4  # independent sums, enough to hide the latency of a multiply-add
_MAX_DEPTH = 1024  # a strip lives in the thread's scratch memory


@dataclass
class StateStrips(CpuRoutine):
    """Its operands and results are the operator's."""

    corrects: bool

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (state, q, *_), (_, last, *records) = kernel.operands, kernel.results
        (batch, heads, depth, features), (_, tokens, _, readers, _) = state.shape, q.shape
        lanes = k.machine.lanes(state.dtype)
        vectors = min(_VECTORS_IN_STRIP, -(-nominal(features) // lanes))
        width = vectors * lanes
        strips, strip = dims.ceil_div(features, width), k.scratch(nominal(depth) * width, state.dtype)
        for sequence, head, index in k.units([batch, heads, strips]):
            column = index * width
            used = Lanes(width) if features % width == 0 else k.first_lanes(k.size(features) - column, width)
            for row in k.range(k.size(depth)):
                (strip + row * width).store(k.address(state, [sequence, head, row, column]).load(used))
            for token in k.range(k.size(tokens)):
                self._write_token(k, kernel, strip, [sequence, token, head], column, used)
                for record in records:
                    _write_back(k, strip, record, [sequence, token, head], column, used)
            _write_back(k, strip, last, [sequence, head], column, used)
        passes = tokens * (1 + self.corrects + readers)
        return Work(
            batch * heads * strips, (passes + 2) * depth * vectors, 2 * passes * dims.product(state.shape)
        )

    def _write_token(
        self, k: Writer, kernel: Kernel, strip: Pointer, position: Sequence[Int], column: Int, used: Lanes
    ) -> None:
        (state, q, keys, values, decay, rate), (answers, *_) = kernel.operands, kernel.results
        depth, whole = k.size(state.shape[2]), Lanes(used.width)
        change = k.address(values, [*position, column]).load(used)
        if self.corrects:
            recalled = k.variable(0, state.dtype, whole.width)
            for row in k.range(depth):
                weight = k.address(keys, [*position, row])[0] * k.address(decay, [*position, row])[0]
                recalled.value = (strip + row * whole.width).load(whole).fma(weight, recalled.value)
            change -= recalled.value
        change *= k.address(rate, position)[0]
        for reader in range(nominal(q.shape[3])):  # the first reads each row as it is updated
            answer = k.variable(0, state.dtype, whole.width)
            for row in k.range(depth):
                cell = strip + row * whole.width
                vector = cell.load(whole)
                if reader == 0:
                    vector *= k.address(decay, [*position, row])[0]
                    cell.store(vector := change.fma(k.address(keys, [*position, row])[0], vector))
                answer.value = vector.fma(k.address(q, [*position, reader, row])[0], answer.value)
            k.address(answers, [*position, reader, column]).store(answer.value, used)


def _write_back(
    k: Writer, strip: Pointer, home: Formula, position: Sequence[Int], column: Int, used: Lanes
) -> None:
    for row in k.range(k.size(home.shape[-2])):
        k.address(home, [*position, row, column]).store(
            (strip + row * used.width).load(Lanes(used.width)), used
        )


@lowers(LinearAttention)
def _lower_linear_attention(s: Scheduler, node: Node) -> list[Formula]:
    state, q, _, v, *_ = node.inputs
    sizes = q.shape[3], *state.shape[2:]
    if not all(isinstance(size, int) and 0 < size <= _MAX_DEPTH for size in sizes):
        return s.expand(node)
    operands = [s.contiguous(x, -1) if x in (state, v) else s.store(x) for x in node.inputs]
    results = [s.result_for(value, range(value.rank)) for value in node.outputs]
    s.launch(StateStrips(node.op.corrects), operands, *results)
    return results
