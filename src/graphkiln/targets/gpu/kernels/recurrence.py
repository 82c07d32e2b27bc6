"""Which recurrences loop inside one kernel."""

from __future__ import annotations

from graphkiln.ir import Constant, Node, Sizes, dims
from graphkiln.ops import Cast, Concat, Elementwise, MatMul, Recurrence, View
from graphkiln.schedule.control import lower_recurrence
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.strides import nominal
from graphkiln.targets.gpu.kernels.product import FEW_ROWS
from graphkiln.targets.gpu.policy import lowers

_MAX_WEIGHT_BYTES = 1 << 20  # one processor takes longer to read more than a launch takes
_MANY_SEQUENCES = 512  # with fewer, processors would be idle if rows shared their reads of the weights
_NEED_NO_HOST = (Cast, Concat, Constant, Elementwise, MatMul, Sizes, View)


@lowers(Recurrence)
def _lower_recurrence(s: Scheduler, node: Node) -> list[Formula]:
    """With small weights, a program takes its rows through every step. Otherwise each step is launched."""
    body = node.op.body
    values = {*body.inputs, *(value for inner in body.nodes for value in inner.outputs)}
    weights = (inner.inputs[1] for inner in body.nodes if isinstance(inner.op, MatMul))
    fits = (
        all(isinstance(inner.op, _NEED_NO_HOST) for inner in body.nodes)
        and all(dims.symbols_of(size) <= set(body.binds) for value in values for size in value.shape)
        and dims.known_le(sum(x.tensor.size * x.dtype.itemsize for x in weights), _MAX_WEIGHT_BYTES)
    )
    rows = FEW_ROWS if nominal(node.inputs[node.op.states].shape[1]) >= _MANY_SEQUENCES else 1
    return lower_recurrence(s, node, rows if fits else None)
