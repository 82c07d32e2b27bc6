"""Shows a graph as text. Graphs with the same structure give the same text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from graphkiln.ir.graph import Graph, Value


def format_graph(graph: Graph, *, origins: bool = False) -> str:
    numbers: dict[Value, int] = {}

    def use(values: Sequence[Value]) -> str:
        return ", ".join(f"%{numbers.setdefault(value, len(numbers))}" for value in values)

    def define(values: Sequence[Value]) -> str:
        return ", ".join(f"{use([value])}: {value.type}" for value in values)

    lines = [f"graph({define(graph.inputs)})"]
    for node in graph.nodes:
        results = f"{define(node.outputs)} = " if node.outputs else ""
        comment = f"  # {', '.join(node.origin)}" if origins and node.origin else ""
        lines.append(f"  {results}{node.op} {use(node.inputs)}".rstrip() + comment)
        for name, subgraph in node.subgraphs.items():
            lines.append(textwrap.indent(f"{name}: {format_graph(subgraph, origins=origins)}", "    "))
    lines.append(f"  return {use(graph.outputs)}")
    return "\n".join(lines)
