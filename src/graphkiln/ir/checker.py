"""Verifies the rules that every pass must keep. A failure is a fault in graphkiln, not in the model."""

from __future__ import annotations

from collections.abc import Set

from graphkiln.ir.dims import Symbol
from graphkiln.ir.graph import Graph
from graphkiln.ir.op import symbols_in


class InvalidGraph(AssertionError):
    pass


def check(graph: Graph, outer_symbols: Set[Symbol] = frozenset()) -> None:
    values, symbols = set(graph.inputs), {*outer_symbols, *graph.binds}
    for node in graph.nodes:
        if not values.issuperset(node.inputs):
            raise InvalidGraph(f"{node.op} reads a value before it is computed")
        if unbound := node.op.uses - symbols:
            raise InvalidGraph(f"{node.op} uses {set(unbound)} before it is bound")
        inferred = node.op.result_types(*(value.type for value in node.inputs))
        types = tuple(value.type for value in node.outputs)
        if types != inferred:
            raise InvalidGraph(f"{node.op} gives {inferred}, not {types}")
        if any(value.producer is not node for value in node.outputs):
            raise InvalidGraph(f"a result of {node.op} names another producer")
        for subgraph in node.subgraphs.values():
            check(subgraph, symbols)
        values.update(node.outputs)
        symbols.update(node.op.defines)
        if unbound := frozenset(symbols_in(types)) - symbols:
            raise InvalidGraph(f"a result of {node.op} has the unbound size {set(unbound)}")
    if not values.issuperset(graph.outputs):
        raise InvalidGraph("an output is never computed")
