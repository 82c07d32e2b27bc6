"""Splits a graph that has operators with no kernel into native stretches, with NumPy in between."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphkiln.ir import (
    Bindings,
    Constant,
    DType,
    Graph,
    Module,
    Node,
    Op,
    ReadSizes,
    Require,
    Sizes,
    Symbol,
    TensorType,
    Value,
)
from graphkiln.ir.dims import sort_key
from graphkiln.ir.op import symbols_in
from graphkiln.ops import Builder, Composite, If, Loop
from graphkiln.ops.opaque import Opaque
from graphkiln.runtime.program import Executable
from graphkiln.schedule.lowerings import PORTABLE_LOWERINGS

Compiler: TypeAlias = Callable[[Module], Executable]

_FREE = (Constant, Sizes, ReadSizes, Require)  # not worth a native call by themselves


@dataclass(frozen=True, eq=False)
class Segment(Op):
    """Native code. Its first input and its last output are the values of the symbols that it shares."""

    code: Executable
    needed: tuple[Symbol, ...]
    bound: tuple[Symbol, ...]

    def run(self, sizes: Bindings, inputs: Sequence[Any]) -> tuple[Any, ...]:
        arrays = [np.array([sizes[symbol] for symbol in self.needed], np.int64), *inputs]
        given = {
            name: np.require(x, requirements=["C", "ALIGNED"])
            for name, x in zip(self.code.inputs, arrays, strict=True)
        }
        *results, values = self.code.run(given).values()
        sizes.update(zip(self.bound, values.tolist(), strict=True))
        return tuple(results)


@dataclass(frozen=True)
class Splitter:
    """Knows the operators and the element types that a target has kernels for."""

    lowerings: Container[type[Op]]
    types: Container[DType]

    def _is_native_type(self, value: Value) -> bool:
        return isinstance(value.type, TensorType) and value.type.dtype in self.types

    def has_kernel(self, node: Node) -> bool:
        kind = type(node.op)
        is_known = issubclass(kind, Composite) or kind in self.lowerings or kind in PORTABLE_LOWERINGS
        return is_known and all(map(self._is_native_type, (*node.inputs, *node.outputs)))

    def is_native(self, graph: Graph) -> bool:
        return all(map(self._is_native_type, graph.inputs)) and all(map(self.has_kernel, graph.walk()))

    def interpreted_operators(self, graph: Graph) -> tuple[str, ...]:
        names: set[str] = set()
        for node in graph.walk():
            if not self.has_kernel(node) and not isinstance(node.op, Constant):
                labels = node.origin if isinstance(node.op, Opaque) else node.origin[:1]
                names.update(label.split()[0] for label in labels or [type(node.op).__name__])
        return tuple(sorted(names))

    def split(self, graph: Graph, compile_module: Compiler) -> Graph:
        """The graph for the interpreter, with a `Segment` in place of each stretch of native nodes."""
        constants = [node for node in graph.nodes if isinstance(node.op, Constant)]
        others = [node for node in graph.nodes if not isinstance(node.op, Constant)]
        last_use = {value: index for index, node in enumerate(others) for value in node.inputs}
        last_use.update(dict.fromkeys(graph.outputs, len(others)))
        nodes, done = constants, 0
        for native, group in itertools.groupby(others, self._is_wholly_native):
            stretch = list(group)
            done += len(stretch)
            if native and not all(isinstance(node.op, _FREE) for node in stretch):
                made = (value for node in stretch for value in node.outputs)
                outputs = [value for value in made if last_use.get(value, 0) >= done]
                nodes.append(_segment(stretch, outputs, compile_module))
            else:
                nodes += [self._with_split_subgraphs(node, compile_module) for node in stretch]
        return dataclasses.replace(graph, nodes=nodes)

    def _is_wholly_native(self, node: Node) -> bool:
        return self.has_kernel(node) and all(map(self.is_native, node.subgraphs.values()))

    def _with_split_subgraphs(self, node: Node, compile_module: Compiler) -> Node:
        if not isinstance(node.op, If | Loop):
            return node
        bodies: Any = {name: self.split(body, compile_module) for name, body in node.subgraphs.items()}
        return dataclasses.replace(node, op=dataclasses.replace(node.op, **bodies))


def _segment(nodes: list[Node], outputs: list[Value], compile_module: Compiler) -> Node:
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
    constants = [value.producer for value in read if value.data is not None]
    inputs = tuple(value for value in read if value.data is None)
    bound = tuple(symbol for node in nodes for symbol in node.op.defines)
    used = {*symbols_in(tuple(value.type for value in inputs)), *(x for node in nodes for x in node.op.uses)}
    needed = tuple(sorted(used.difference(bound), key=sort_key))
    renamed = {symbol: Symbol(symbol.name, symbol.low, symbol.high, late=True) for symbol in needed}
    inner = Graph(inputs, constants + nodes, tuple(outputs)).substituted(renamed)

    g = Builder()
    g.emit_all(ReadSizes(tuple(renamed.values())), g.input(TensorType(DType.INT64, (len(needed),)), "sizes"))
    values = {x: g.input(x.type, f"input {index}", binds=()) for index, x in enumerate(inner.inputs)}
    for node in inner.nodes:
        g.origin = node.origin
        values.update(zip(node.outputs, g.copy(node, [values[x] for x in node.inputs]), strict=True))
    results = [*(values[x] for x in inner.outputs), g.constant(np.array(bound, object), DType.INT64)]
    module = Module(g.finish(results), tuple(f"output {index}" for index in range(len(results))))
    return Node(Segment(compile_module(module), needed, bound), inputs, tuple(outputs))
