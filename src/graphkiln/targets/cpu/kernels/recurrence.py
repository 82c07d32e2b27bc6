"""How a recurrence is shared among threads.

for each direction and block of the batch's rows, side by side:
    for each step:  state = body(state, inputs[step]), which is products and their epilogues
"""

from __future__ import annotations

from graphkiln.ir import Node, dims
from graphkiln.ops import Recurrence
from graphkiln.schedule.control import lower_recurrence
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.lowerings import lowers


@lowers(Recurrence)
def _lower_recurrence(s: Scheduler, node: Node) -> list[Formula]:
    """If one core's cache holds the weights, each tile of rows runs alone, with no waiting between steps.

    Otherwise threads share each step, and so each keeps its own part of the weights in cache.
    """
    values = [value for inner in node.op.body.nodes for value in (*inner.inputs, *inner.outputs)]
    is_bounded = all(
        dims.symbols_of(size) <= set(node.op.body.binds) for value in values for size in value.shape
    )
    is_packed = len(node.inputs) == node.op.states + node.op.sequences
    weight_bytes = sum(value.data.nbytes for value in set(values) if value.data is not None)
    fits = is_bounded and is_packed and weight_bytes <= s.target.machine.l2_bytes * 3 // 4
    return lower_recurrence(s, node, Microkernel.rows if fits else None)
