"""Makes a graph straight-line code of fixed sizes: no composites, no loops, and every constant computed."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.ir import Bindings, Constant, Graph, Node, ReadSizes, Require, Symbol, TensorType, Value
from graphkiln.ir.interpreter import run_node
from graphkiln.ops import Broadcast, Builder, Composite, Concat, If, Loop, Softmax
from graphkiln.ops.shape_rules import concrete
from graphkiln.vespa.exporter.expansions import EXPANSIONS, softmax_on_original_axes

MAX_OPERATIONS = 200_000
MAX_FOLDED_CELLS = 2**29


class Refusal(ModelError):
    """A node that ranking expressions cannot compute."""

    def __init__(self, node: Node, reason: object) -> None:
        super().__init__(f"{node.where}cannot be a ranking expression: {reason}")


def flatten(graph: Graph) -> Graph:
    """The inputs' shapes must be fixed. Checks on their values are dropped, as Vespa cannot fail a hit."""
    flattener = _Flattener()
    g = flattener.g
    inputs = [flattener.nonempty(g.input(value.type, value.name)) for value in graph.inputs]
    return g.finish(flattener.run(graph, inputs))


class _Flattener:
    def __init__(self) -> None:
        self.g = Builder()
        self.sizes: Bindings = {}
        self.folded: dict[Hashable, list[Value]] = {}
        self.budget = MAX_OPERATIONS  # that loops may still unroll to

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        self._bind(graph.binds, graph.inputs, inputs)
        values, caller = dict(zip(graph.inputs, inputs, strict=True)), self.g.origin
        for node in graph.nodes:
            self.g.origin = node.origin or caller
            node = Node(node.op, tuple(values[value] for value in node.inputs), node.outputs, self.g.origin)
            results = [self.nonempty(result) for result in self._add(node)]
            self._bind(node.op.defines if node.outputs else (), node.outputs, results)
            for old, new in zip(node.outputs, results, strict=True):
                values[old], new.name = new, new.name or old.name
        self.g.origin = caller
        return [values[value] for value in graph.outputs]

    def nonempty(self, value: Value) -> Value:
        """Vespa has no empty dense tensors. As constants, they fold away."""
        return value if value.tensor.size else self.g.constant(np.zeros(concrete(value.shape)), value.dtype)

    def _bind(self, symbols: Sequence[Symbol], formal: Sequence[Value], actual: Sequence[Value]) -> None:
        for old, new in zip(formal, actual, strict=True) if symbols else ():
            pairs = zip(old.shape, concrete(new.shape), strict=True)
            self.sizes |= {dim: size for dim, size in pairs if isinstance(dim, Symbol) and dim in symbols}

    def _add(self, node: Node) -> Sequence[Value]:
        g, op = self.g, node.op
        is_constant = all(value.data is not None for value in node.inputs)
        if not all(isinstance(value.type, TensorType) for value in node.outputs):
            raise Refusal(node, "Vespa has only tensors, and no sequences, maps or optional values")
        if isinstance(op, If):
            return self._branch(node)
        if isinstance(op, Loop):
            return self._unroll(node)
        is_sized = op.uses <= self.sizes.keys()
        reads_data = isinstance(op, ReadSizes) and not is_constant
        checks_data = isinstance(op, Require) and not is_sized and not op.guard
        if reads_data or checks_data:  # it is refused only if another node needs the sizes
            self.sizes = {symbol: size for symbol, size in self.sizes.items() if symbol not in op.defines}
            return ()
        if not is_sized or (op.defines and not is_constant):
            raise Refusal(node, "a size depends on the data")
        if not op.pure:
            raise Refusal(node, "it draws random numbers or calls Python")
        node.op = op = op.substituted({symbol: self.sizes[symbol] for symbol in op.uses})
        if isinstance(op, Constant):
            return g.copy(node, ())
        if is_constant:
            return self._fold(node)
        if isinstance(op, Softmax) and (result := softmax_on_original_axes(g, op, node.inputs[0])):
            return [result]
        if isinstance(op, Composite) or type(op) in EXPANSIONS:
            return self.run(_expanded(node), node.inputs)
        return [g.concat(node.inputs, op.axis)] if isinstance(op, Concat) else g.emit_all(op, *node.inputs)

    def _fold(self, node: Node) -> list[Value]:
        key = node.op, node.inputs
        if key in self.folded and not node.op.defines:
            return self.folded[key]
        types: Any = node.op.infer(*(value.type for value in node.inputs))
        is_stored = isinstance(types, TensorType) and types.is_static and not isinstance(node.op, Broadcast)
        if is_stored and (cells := math.prod(concrete(types.shape))) > MAX_FOLDED_CELLS:
            raise Refusal(node, f"it makes a constant of {cells} cells, past the limit of 2^29")
        try:
            arrays = run_node(node, [value.data for value in node.inputs], self.sizes)
        except GraphkilnError as error:
            raise ModelError(str(error)) from None
        results = [self.g.constant(array, old.dtype) for array, old in zip(arrays, node.outputs, strict=True)]
        for value in results if node.inputs else ():
            value.name = value.name or node.inputs[0].name
        self.folded[key] = results
        return results

    def _branch(self, node: Node) -> list[Value]:
        condition, *captures = node.inputs
        if condition.data is not None:
            return self.run(node.op.then if condition.data else node.op.otherwise, captures)
        then, otherwise = self.run(node.op.then, captures), self.run(node.op.otherwise, captures)
        pairs = list(zip(then, otherwise, strict=True))
        if any(a.type != b.type for a, b in pairs):
            raise Refusal(node, "a size depends on which branch the data selects")
        return [self.g.where(condition, a, b) for a, b in pairs]

    def _unroll(self, node: Node) -> list[Value]:
        g, body, count = self.g, node.op.body, node.op.carried
        limit, condition, *rest = node.inputs
        carried, captures = rest[:count], rest[count:]
        trips: list[list[Value]] = []
        while limit.data is None or len(trips) < limit.data:
            if limit.data is None or condition.data is None:
                raise Refusal(node, "the number of iterations depends on the data")
            if not condition.data:
                break
            cost = len(body.nodes) + 1
            never_breaks = body.outputs[0].data
            ahead = int(limit.data) - len(trips) if never_breaks else 1
            if ahead * cost > self.budget:
                raise Refusal(node, f"unrolled, it is past the limit of {MAX_OPERATIONS} operations")
            self.budget -= cost
            condition, *results = self.run(body, [g.constant(len(trips)), *carried, *captures])
            carried = results[:count]
            trips.append(results[count:])
        if not trips and len(node.outputs) > count:
            raise Refusal(node, "it runs no iterations, and Vespa has no empty dense tensors")
        return [*carried, *(self._stack(parts) for parts in zip(*trips, strict=True))]

    def _stack(self, parts: Sequence[Value]) -> Value:
        arrays = [part.data for part in parts if part.data is not None]
        return self.g.constant(np.stack(arrays)) if len(arrays) == len(parts) else self.g.stack(parts, 0)


def _expanded(node: Node) -> Graph:
    g = Builder()
    expand = EXPANSIONS.get(type(node.op)) or type(node.op).decompose
    results = expand(node.op, g, *(g.input(value.type) for value in node.inputs))
    return g.finish(results if isinstance(results, tuple) else [results])
