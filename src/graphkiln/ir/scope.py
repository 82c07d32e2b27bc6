"""A graph or subgraph under construction."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphkiln.ir.dims import Dim, Symbol
from graphkiln.ir.graph import Graph, Node, Origin, Value
from graphkiln.ir.intrinsics import Constant, Sizes
from graphkiln.ir.op import Op


@dataclass
class Scope:
    inputs: list[Value] = field(default_factory=list)
    binds: list[Symbol] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    known: dict[Hashable, tuple[Value, ...]] = field(default_factory=dict)
    # For a loop's body:
    first_inputs: Sequence[Value] = ()  # the outer values that its inputs are on the first trip
    counter: tuple[Symbol, Dim] | None = None  # the number of the trip, and the limit that it stays below

    def captures(self, outputs: Sequence[Value]) -> list[Value]:
        """The outer values that it reads. Constants are copied in, and so are not among them."""
        return [value for value in self._outer_values(outputs) if not _is_copied(value)]

    def close(self, outputs: Sequence[Value], captures: Sequence[Value] = ()) -> Graph:
        """The finished graph. Its inputs end with one for each of `captures`."""
        inner = {value: Value(value.type, name=value.name) for value in captures}
        inputs = (*self.inputs, *inner.values())
        copies = []
        for value in filter(_is_copied, self._outer_values(outputs)):
            copies.append(new_node(value.producer.op, (), None, value.producer.origin))
            inner[value] = copies[-1].output
        if inner:
            for node in self.nodes:
                node.inputs = tuple(inner.get(value, value) for value in node.inputs)
        results = tuple(inner.get(value, value) for value in outputs)
        return Graph(inputs, copies + self.nodes, results, tuple(self.binds)).pruned()

    def _outer_values(self, outputs: Sequence[Value]) -> list[Value]:
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        read = dict.fromkeys([*(value for node in self.nodes for value in node.inputs), *outputs])
        return [value for value in read if value not in own]


def graph_for(values: Sequence[Value], scopes: Sequence[Scope], given: Mapping[Value, Any]) -> Graph | None:
    """The part of open scopes that computes `values` from the inputs in `given`. None if they need others."""
    nodes = [node for scope in scopes for node in scope.nodes]
    known = [scope for scope in scopes if all(value in given for value in scope.inputs)]
    binds = tuple(symbol for scope in known for symbol in scope.binds)
    graph = Graph(tuple(given), nodes, tuple(values), binds).pruned(keep_checks=False)
    read = {*values, *(operand for node in graph.nodes for operand in node.inputs)}
    missing = (value for scope in scopes for value in scope.inputs if value not in given)
    return None if graph.free_symbols or not read.isdisjoint(missing) else graph


def _is_copied(value: Value) -> bool:
    return isinstance(value.producer.op, Constant | Sizes)


def new_node(op: Op, inputs: tuple[Value, ...], builder: Any, origin: Origin) -> Node:
    types = op.result_types(*(value.type for value in inputs))
    outputs = tuple(Value(type, builder) for type in types)
    node = Node(op, inputs, outputs, origin)
    for value in outputs:
        value.producer = node
    if isinstance(op, Constant):
        node.output.data = op.array
    return node
