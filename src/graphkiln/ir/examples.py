"""Works out what the values of an unfinished graph are for the inputs that a variant is built for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphkiln.ir.graph import Graph, Value
from graphkiln.ir.scope import Scope


def graph_for(values: Sequence[Value], scopes: Sequence[Scope], given: Mapping[Value, Any]) -> Graph | None:
    """From the inputs in `given` to `values`. None if they also depend on other inputs of the scopes."""
    nodes = [node for scope in scopes for node in scope.nodes]
    known = [scope for scope in scopes if all(value in given for value in scope.inputs)]
    binds = tuple(symbol for scope in known for symbol in scope.binds)
    graph = Graph(tuple(given), nodes, tuple(values), binds).pruned(keep_checks=False)
    read = {*values, *(operand for node in graph.nodes for operand in node.inputs)}
    missing = (value for scope in scopes for value in scope.inputs if value not in given)
    return None if graph.free_symbols or not read.isdisjoint(missing) else graph
