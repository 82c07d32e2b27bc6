"""Drops the results of branches, loops and recurrences that nothing needs, with the work that makes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import replace

from graphkiln.ir import Graph, Node, Symbol, Value
from graphkiln.ir.op import symbols_in
from graphkiln.ops.control import If, Loop
from graphkiln.ops.recurrence import Recurrence


def without_unused_results(graph: Graph) -> Graph:
    """It changes the nodes in place, so `graph` is not to be used again."""
    if not any(isinstance(node.op, If | Loop | Recurrence) for node in graph.nodes):
        return graph
    needs = _Needs()
    needs.add(graph, graph)
    return _trimmed(graph, graph.inputs, graph.outputs, needs.closure([graph, *graph.outputs]))


class _Needs:
    """What each value, symbol and node needs, across all subgraphs: a carried value may need itself."""

    def __init__(self) -> None:
        self._needs: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        self._carriers: defaultdict[Hashable, list[Value]] = defaultdict(list)  # any one gives the symbol

    def add(self, graph: Graph, owner: Graph | Node) -> None:
        needs = self._needs
        for node in graph.nodes:
            if not node.outputs and not node.op.defines:
                needs[owner].append(node)  # a check
            for value in node.outputs:
                needs[value] += [node, *symbols_in(value.type)]
            if isinstance(node.op, If):
                self._add_branches(node)
            elif isinstance(node.op, Loop):
                self._add_loop(node)
            else:
                needs[node] += [*node.inputs, *node.op.uses]
                for symbol in node.op.defines:
                    needs[symbol].append(node)

    def _add_branches(self, node: Node) -> None:
        self._needs[node].append(node.inputs[0])
        self._carry(node.op.fresh, node.outputs)
        for branch in node.op.then, node.op.otherwise:
            self.add(branch, node)
            self._link(node.outputs, branch.outputs)
            self._link(branch.inputs, node.inputs[1:])

    def _add_loop(self, node: Node) -> None:
        body, carried = node.op.body, slice(1, 1 + node.op.carried)
        self.add(body, node)
        self._needs[node] += [*node.inputs[:2], body.outputs[0]]
        self._carry(node.op.fresh, node.outputs)
        self._carry(body.binds, body.inputs[carried])
        self._link(node.outputs, body.outputs[1:])
        self._link(body.inputs[1:], node.inputs[2:])
        self._link(body.inputs[carried], node.outputs)
        self._link(node.outputs, body.inputs[carried])

    def _link(self, values: Iterable[Value], sources: Iterable[Value]) -> None:
        for value, source in zip(values, sources, strict=False):
            self._needs[value].append(source)

    def _carry(self, symbols: Iterable[Symbol], values: Iterable[Value]) -> None:
        own = set(symbols)
        for value in values:
            for symbol in own.intersection(symbols_in(value.type)):
                self._carriers[symbol].append(value)

    def closure(self, pending: list[Hashable]) -> set[Hashable]:
        live: set[Hashable] = set()
        symbols: list[Hashable] = []  # these wait, since a value that is needed anyway may give them
        while pending or symbols:
            if not pending:
                carriers = self._carriers[symbols.pop()]
                pending += carriers[:1] if live.isdisjoint(carriers) else []
            elif (thing := pending.pop()) not in live:
                live.add(thing)
                pending += self._needs[thing]
                symbols += [thing] if thing in self._carriers else []
        return live


def _trimmed(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value], live: Set[Hashable]) -> Graph:
    nodes = [node for node in graph.nodes if node in live]
    for node in nodes:
        if isinstance(node.op, If):
            _trim_branches(node, live)
        elif isinstance(node.op, Loop):
            _trim_loop(node, live)
        elif isinstance(node.op, Recurrence):
            _trim_recurrence(node, live)
    bound = set(symbols_in(tuple(value.type for value in inputs)))
    return Graph(tuple(inputs), nodes, tuple(outputs), tuple(x for x in graph.binds if x in bound))


def _trim_branches(node: Node, live: Set[Hashable]) -> None:
    then, otherwise = node.op.then, node.op.otherwise
    taken = [a in live or b in live for a, b in zip(then.inputs, otherwise.inputs, strict=True)]
    given = [value in live for value in node.outputs]
    then, otherwise = (
        _trimmed(branch, _chosen(branch.inputs, taken), _chosen(branch.outputs, given), live)
        for branch in (then, otherwise)
    )
    node.op = replace(node.op, then=then, otherwise=otherwise)
    _keep(node, [True, *taken], given)


def _trim_loop(node: Node, live: Set[Hashable]) -> None:
    body = node.op.body
    taken, given = ([value in live for value in side] for side in (body.inputs[1:], node.outputs))
    body = _trimmed(body, _chosen(body.inputs, [True, *taken]), _chosen(body.outputs, [True, *given]), live)
    node.op = replace(node.op, body=body, carried=sum(given[: node.op.carried]))
    _keep(node, [True, True, *taken], given)


def _trim_recurrence(node: Node, live: Set[Hashable]) -> None:
    body = node.op.body
    given = [position < node.op.states or value in live for position, value in enumerate(node.outputs)]
    node.op = replace(node.op, body=replace(body, outputs=_chosen(body.outputs, given)).pruned())
    node.outputs = _chosen(node.outputs, given)


def _keep(node: Node, taken: Sequence[bool], given: Sequence[bool]) -> None:
    node.inputs, node.outputs = _chosen(node.inputs, taken), _chosen(node.outputs, given)
    results = tuple(value.type for value in node.outputs)
    shown = set(symbols_in(results))
    node.op = replace(node.op, results=results, fresh=tuple(x for x in node.op.fresh if x in shown))


def _chosen(values: Sequence[Value], wanted: Sequence[bool]) -> tuple[Value, ...]:
    return tuple(value for value, is_wanted in zip(values, wanted, strict=True) if is_wanted)
