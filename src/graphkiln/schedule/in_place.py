"""Lets a loop's body scatter into a carried value where it lies, so a trip costs only what it changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.ir import Graph, Node, Value
from graphkiln.ops import Scatter
from graphkiln.schedule.expressions import Buffer, loads
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.strides import dense_strides


class _Permit(NamedTuple):
    buffers: set[Buffer]  # that may be overwritten
    survivors: list[Value]  # made before the scatter, and still read by it or after it


def permit_overwriting(s: Scheduler, body: Graph, carried: Sequence[Formula]) -> None:
    """Call this before `body` is scheduled. Nothing outside it may need the old contents of `carried`."""
    live = dict.fromkeys(body.outputs)
    for node in reversed(body.nodes):
        for value in node.outputs:
            live.pop(value, None)
        if isinstance(node.op, Scatter):
            survivors = [*dict.fromkeys([*live, *node.inputs[1:]])]
            s.memo[_Permit, node.output] = _Permit({x.buffer for x in carried}, survivors)
        live.update(dict.fromkeys(node.inputs))


def scatter_destination(s: Scheduler, node: Node) -> Formula:
    """Dense memory that holds the node's first operand, and is the node's to change."""
    x = s[value := node.inputs[0]]
    permit = s.memo.pop((_Permit, node.output), None)
    is_dense = x.is_stored and x.strides == dense_strides(x.shape)
    if not (permit and is_dense and x.buffer in permit.buffers and value not in permit.survivors):
        return fresh_copy(s, x)
    for survivor in permit.survivors:  # a formula reads only when it is used, which would be too late
        if any(load.buffer is x.buffer for load in loads(s[survivor].expression)):
            s.formulas[survivor] = fresh_copy(s, s[survivor])
    return x


def fresh_copy(s: Scheduler, formula: Formula) -> Formula:
    """Unlike `Scheduler.copy`, never a constant."""
    home = s.allocate(formula.dtype, formula.shape)
    s.write(formula, home)
    return home
