"""Schedules branches, loops and recurrences."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from graphkiln.ir import Dim, Graph, Node, Require, Shape, Symbol, Value, dims
from graphkiln.ops import Concat, Scatter
from graphkiln.ops.control import UNEVEN_STACK
from graphkiln.ops.shape_rules import with_item
from graphkiln.schedule.appending import claim
from graphkiln.schedule.expressions import Literal, Load
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.in_place import fresh_copy, permit_overwriting
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Assign, Branch, Check, Read, Repeat, Spread, Swap, Tasks


def lower_if(s: Scheduler, node: Node) -> list[Formula]:
    condition = _as_dim(s, s[node.inputs[0]])
    captures = [s.store(value) for value in node.inputs[1:]]
    results = [s.homes[x] if x in s.growths else s.allocate(x.dtype, x.shape) for x in node.outputs]
    blocks = []
    for graph in (node.op.then, node.op.otherwise):
        with s.block() as steps:
            outputs = s.add_graph(graph, captures)
            steps.append(Assign(_matched(node.op.fresh, results, outputs)))
            for outer, inner, output, result in zip(
                node.outputs, graph.outputs, outputs, results, strict=True
            ):
                if growth := s.growths.get(outer):
                    if s.growths.get(inner) is growth:
                        continue  # it is there already
                    claim(s, growth, result.shape, with_item(result.shape, growth.axis, 0))
                s.write(_retyped(output, result.shape), result)
        blocks.append(steps)
    s.steps.append(Branch(condition, *blocks))
    return results


class _Appending(NamedTuple):
    """A carried value that each trip only lengthens. It grows in place, so that a loop takes linear time."""

    axis: int
    added: Value
    room: Symbol  # the length of its buffer

    @staticmethod
    def between(old: Value, new: Value) -> _Appending | None:
        concat = new.producer
        if not isinstance(concat.op, Concat) or len(concat.inputs) != 2 or concat.inputs[0] is not old:
            return None
        axis = concat.op.axis
        if any(size != 1 for size in old.shape[:axis]) or old.shape[axis + 1 :] != new.shape[axis + 1 :]:
            return None
        return _Appending(axis, concat.inputs[1], Symbol("room", late=True))

    def start(self, s: Scheduler, old: Value, initial: Formula) -> Formula:
        s.steps.append(Assign({self.room: initial.shape[self.axis]}))
        return _retyped(s.allocate(old.dtype, with_item(old.shape, self.axis, self.room)), old.shape)

    def append(self, s: Scheduler, old: Formula, added: Formula) -> Formula:
        whole, length, extra = Formula.of(old.buffer), old.shape[self.axis], added.shape[self.axis]
        s.steps.append(Assign({self.room: length + extra}))
        s.write(added, whole.narrowed(self.axis, length, extra))
        return whole


def lower_loop(s: Scheduler, node: Node) -> list[Formula]:
    body, count, fresh = node.op.body, node.op.carried, node.op.fresh
    limit, condition, *rest = node.inputs
    captures = [s.store(value) for value in rest[count:]]
    initial = [s[value] for value in rest[:count]]
    taken, given = body.inputs[1 : 1 + count], body.outputs[1 : 1 + count]
    appendings = list(map(_Appending.between, taken, given))
    carried = [
        appending.start(s, value, first) if appending else s.allocate(value.dtype, value.shape)
        for value, first, appending in zip(taken, initial, appendings, strict=True)
    ]
    if any(appendings):
        body = _without_appending(body, appendings)
    trip, going = Symbol("trip", late=True), Symbol("going", 0, 1, late=True)
    trips = _as_dim(s, s[limit])
    s.steps.append(Assign(dict.fromkeys(fresh, 0)))
    s.steps.append(Assign({going: _as_dim(s, s[condition])} | _matched(body.binds, carried, initial)))
    for value, home in zip(initial, carried, strict=True):
        s.write(_retyped(value, home.shape), home)

    stacks = [s.allocate(value.dtype, (trip + 1, *value.shape[1:])) for value in node.outputs[count:]]
    replaced = [x for x, grows in zip(carried, appendings, strict=True) if not grows]
    with s.block() as steps:
        outputs = _add_body(s, body, [Formula((), Load(None, trip, ())), *carried, *captures], replaced)
        following = [
            appending.append(s, old, output) if appending else old if output == old else fresh_copy(s, output)
            for appending, old, output in zip(appendings, carried, outputs[1:], strict=False)
        ]
        for stack, part in zip(stacks, outputs[1 + count :], strict=True):
            _push(s, stack, part, trip, fresh)
        steps.append(Assign({going: _as_dim(s, outputs[0])} | _matched(body.binds, carried, following)))
        # A buffer that stays in place is swapped with itself, which keeps its memory between trips.
        steps += [Swap(old.buffer, new.buffer) for old, new in zip(carried, following, strict=True)]
    s.steps.append(Repeat(trip, trips, steps, going))

    finals = [*carried, *(stack.narrowed(0, 0, trip) for stack in stacks)]
    s.steps.append(Assign(_matched(fresh, node.outputs, finals)))
    return [_retyped(final, value.shape) for final, value in zip(finals, node.outputs, strict=True)]


def _add_body(s: Scheduler, body: Graph, inputs: list[Formula], replaced: list[Formula]) -> list[Formula]:
    """Its scatters may overwrite the carried values that each trip replaces."""
    permit_overwriting(s, body, replaced)
    has_scatter = any(isinstance(node.op, Scatter) for node in body.nodes)
    buffers = {x.buffer for x in replaced if has_scatter}
    s.overwritable |= buffers
    outputs = s.add_graph(body, inputs)
    s.overwritable -= buffers
    return outputs


def _without_appending(body: Graph, appendings: Sequence[_Appending | None]) -> Graph:
    """The body that gives only what is added to each value that grows in place."""
    outputs = list(body.outputs)
    for position, appending in enumerate(appendings, 1):
        if appending:
            outputs[position] = appending.added
    return Graph(body.inputs, body.nodes, tuple(outputs), body.binds).pruned()


def _push(s: Scheduler, stack: Formula, part: Formula, trip: Symbol, fresh: Collection[Symbol]) -> None:
    """Add one trip's slice to a stacked result. The first trip sets the sizes that all must keep."""
    sizes = dims.match(fresh, stack.shape[1:], part.shape)
    for symbol, size in sizes.items():
        change = (symbol - size) * dims.minimum(trip, 1)
        s.steps.append(Check(Require(change, "==", 0, UNEVEN_STACK), s.origin))
    s.steps.append(Assign(sizes))
    s.write(_retyped(part, stack.shape[1:]), stack.item(trip))


def lower_recurrence(s: Scheduler, node: Node, block_rows: int | None) -> list[Formula]:
    """Each block of `block_rows` rows runs through all the steps on its own. None makes one block."""
    op = node.op
    states = [s[value] for value in node.inputs[: op.states]]
    others = [s.store(value) for value in node.inputs[op.states :]]
    sequences, shared = others[: op.sequences], others[op.sequences :]
    length, batch = sequences[0].shape[:2]
    results = [s.home(value) for value in node.outputs]

    block, step = Symbol("block", late=True), Symbol("step", late=True)
    blocks = 1 if block_rows is None else dims.ceil_div(batch, block_rows)
    first: Dim = 0
    rows = room = batch
    if block_rows is not None and blocks != 1:
        first, room = block * block_rows, block_rows
        rows = dims.clamp(batch - first, 0, block_rows)
    body = op.body.substituted(dict.fromkeys(op.body.binds, rows))

    def at_step(sequence: Formula) -> Formula:
        return sequence.item(length - 1 - step if op.reverse else step).narrowed(0, first, rows)

    with s.block() as steps:
        # The old and the new state take turns in the two halves of a buffer.
        pairs = [s.allocate(x.dtype, (2, room, *x.shape[1:])).narrowed(1, 0, rows) for x in states]
        for state, pair in zip(states, pairs, strict=True):
            s.write(state.narrowed(0, first, rows), pair.item(0))
        with s.block() as one_step:
            inputs = [*(pair.item(step % 2) for pair in pairs), *map(at_step, sequences), *shared]
            homes = [*(pair.item(1 - step % 2) for pair in pairs), *map(at_step, results[op.states :])]
            s.add_graph(body, inputs, homes)
        steps.append(Repeat(step, length, one_step))
        for pair, result in zip(pairs, results, strict=False):
            s.write(pair.item(length % 2), result.narrowed(0, first, rows))
    s.steps += steps if block_rows is None else [Spread([Tasks(block, blocks, steps)], s.origin)]
    return results


def _as_dim(s: Scheduler, scalar: Formula) -> Dim:
    expression = scalar.expression
    if isinstance(expression, Literal):
        return int(expression.value)
    if isinstance(expression, Load) and not expression.buffer and not expression.lookups:
        return expression.offset
    symbol = Symbol("scalar", late=True)
    s.steps.append(Read((symbol,), (scalar if scalar.is_stored else s.copy(scalar)).viewed((1,))))
    return symbol


def _retyped(formula: Formula, shape: Shape) -> Formula:
    """The same tensor, with its sizes under other names."""
    return formula.sliced((0,) * len(shape), (1,) * len(shape), shape)


def _matched(
    symbols: Collection[Symbol], named: Sequence[Formula | Value], actual: Sequence[Formula]
) -> dict[Symbol, Dim]:
    """The sizes in `actual` that `symbols` stand for in the shapes of `named`."""
    sizes: dict[Symbol, Dim] = {}
    for x, y in zip(named, actual, strict=True):
        sizes |= dims.match(symbols, x.shape, y.shape)
    return sizes
