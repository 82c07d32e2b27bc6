"""Schedules the operators that add rows to a past, which may already be where the result belongs."""

from __future__ import annotations

from graphkiln.ir import Dim, Node, Require, Shape, Symbol, dims
from graphkiln.runtime.abi import NEEDS_ROOM
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.growth import IN_PLACE, ROOM, Growth
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Assign, Check, Read, Repeat


def claim(s: Scheduler, growth: Growth, shape: Shape, kept: Shape) -> Formula:
    """Where a result of `shape` goes, which starts with a part of the source of shape `kept`.

    A run in place stops here if the result does not fit, or if it would overwrite some of the source.
    """
    source, axis = growth.source.shape, growth.axis
    # Sizes that an If decides are needed now, before its branch ends.
    named = zip(growth.result.shape, shape, strict=True)
    if early := {name: size for name, size in named if isinstance(name, Symbol) and name != size}:
        s.steps.append(Assign(early))
    for have, want in zip(source, kept, strict=True):
        _unless_copying(s, IN_PLACE * (have - want))
    room = dims.maximum(ROOM, source[axis])
    s.steps.append(Check(Require(IN_PLACE * shape[axis], "<=", room, NEEDS_ROOM, (shape[axis],)), ()))
    return growth.view(growth.result, shape)


def _unless_copying(s: Scheduler, difference: Dim) -> None:
    if difference != 0:
        s.steps.append(Check(Require(difference, "==", 0, "the state must be copied"), ()))


def lower_growing_concat(s: Scheduler, node: Node) -> Formula:
    axis, (past, *parts) = node.op.axis, node.inputs
    result = claim(s, s.growths[node.output], node.output.shape, past.shape)
    start = past.shape[axis]
    copied = start * (1 - IN_PLACE)
    s.write(s[past].narrowed(axis, 0, copied), result.narrowed(axis, 0, copied))
    for part in parts:
        s.write(s[part], result.narrowed(axis, start, part.shape[axis]))
        start = start + part.shape[axis]
    return result


def lower_append_rows(s: Scheduler, node: Node) -> Formula:
    """One sequence at a time. In place, the rows of the past that follow the new ones stay as they are."""
    past, new = s[node.inputs[0]], s[node.inputs[1]]
    counts = [s.store(x) for x in node.inputs[2:]]
    length, capacity, growth = past.shape[2], node.op.capacity, s.growths.get(node.output)
    result = claim(s, growth, node.output.shape, past.shape) if growth else s.home(node.output)
    in_place = IN_PLACE if growth else 0
    sequence, held, added = (Symbol(name, late=True) for name in ("sequence", "held", "added"))

    def write(source: Formula, first: Dim, rows: Dim) -> None:
        s.write(source.item(sequence).narrowed(1, 0, rows), result.item(sequence).narrowed(1, first, rows))

    with s.block() as steps:
        for symbol, count in zip((held, added), counts, strict=True):
            steps.append(Read((symbol,), count.narrowed(0, sequence, 1)))
        steps.append(Assign({held: dims.minimum(held, length)}))
        steps.append(Assign({added: dims.minimum(added, dims.minimum(new.shape[2], capacity - held))}))
        if growth:  # a stream has handed out the past's rows, so they must keep their values
            _unless_copying(s, (ROOM if growth.is_sole_reader else IN_PLACE) * (length - held))
        write(past, 0, (length if node.op.keeps_rest else held) * (1 - in_place))
        write(new, held, added)
        end = dims.maximum(held + added, length * (1 if node.op.keeps_rest else in_place))
        write(Formula.filled(result.shape, 0, result.dtype), end, capacity - end)
    s.steps.append(Repeat(sequence, result.shape[0], steps))
    return result
