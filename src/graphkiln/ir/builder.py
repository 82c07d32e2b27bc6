"""Builds graphs node by node, folding constants and merging duplicates as it goes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from graphkiln.errors import ModelError, NeedsExample
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Expr, Symbol
from graphkiln.ir.dtypes import DType
from graphkiln.ir.folding import FOLDING_ROOM, FOLDING_ROOM_BYTES, FOLDING_ROOM_FACTOR, fold, held_bytes
from graphkiln.ir.graph import Graph, Node, Origin, Value
from graphkiln.ir.interpreter import bind_sizes, run_graph
from graphkiln.ir.intrinsics import Constant, Require, Sizes
from graphkiln.ir.op import Array, Bindings, Op, symbols_in
from graphkiln.ir.types import Type

_MERGED_CONSTANT_BYTES = 256


@dataclass
class Scope:
    """A graph or subgraph under construction."""

    inputs: list[Value] = field(default_factory=list)
    binds: list[Symbol] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    known: dict[Hashable, tuple[Value, ...]] = field(default_factory=dict)

    def captures(self, outputs: Sequence[Value]) -> list[Value]:
        """The outer values that it reads. Constants are copied in, and so are not among them."""
        return [value for value in self._outer_values(outputs) if not _is_copied(value)]

    def close(self, outputs: Sequence[Value], captures: Sequence[Value] = ()) -> Graph:
        """The finished graph. Its inputs end with one for each of `captures`."""
        inner = {value: Value(value.type, name=value.name) for value in captures}
        inputs = (*self.inputs, *inner.values())
        copies = []
        for value in filter(_is_copied, self._outer_values(outputs)):
            copies.append(_new_node(value.producer.op, (), None, value.producer.origin))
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


class GraphBuilder:
    """The mechanics of building. `graphkiln.ops.Builder` adds the vocabulary."""

    def __init__(self) -> None:
        self.origin: Origin = ()  # given to each new node
        self.scopes = [Scope()]
        self.examples: dict[Value, Any] = {}  # the inputs of the run that a variant is built for
        self._room = FOLDING_ROOM_BYTES  # that is left for folded results

    def input(self, type: Type, name: str = "", *, binds: Sequence[Symbol] | None = None) -> Value:
        """Add an input to the innermost graph. In the outermost, it binds all its symbols by default."""
        scope = self.scopes[-1]
        if binds is None:
            binds = list(symbols_in(type)) if len(self.scopes) == 1 else []
        scope.binds += [symbol for symbol in dict.fromkeys(binds) if symbol not in scope.binds]
        scope.inputs.append(Value(type, self, name))
        return scope.inputs[-1]

    def finish(self, outputs: Sequence[Value]) -> Graph:
        return self.scopes[0].close(outputs)

    @contextmanager
    def subgraph(self) -> Iterator[Scope]:
        """Nodes built in this block go to a new scope, and may read the values of enclosing ones."""
        self.scopes.append(Scope())
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    def emit(self, op: Op, *inputs: Value) -> Value:
        (result,) = self.emit_all(op, *inputs)
        return result

    def emit_all(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        """Add a node with any number of results."""
        key = op, inputs
        if op.pure and (known := self.recall(key)) is not None:
            return known
        node = _new_node(op, inputs, self, self.origin)
        if (arrays := fold(node)) is not None:
            results = self._folded(node, arrays)
        else:
            self._room += FOLDING_ROOM_FACTOR * held_bytes(op.array) if isinstance(op, Constant) else 0
            self.scopes[-1].nodes.append(node)
            results = node.outputs
        self.scopes[-1].known[key] = results
        return results

    def _folded(self, node: Node, arrays: Sequence[Array]) -> tuple[Value, ...]:
        """Each result is kept, so a few nodes that double a constant in turn could fill the memory."""
        if (room := self._room - sum(map(held_bytes, arrays))) < 0:
            raise ModelError(
                f"the constants that are computed from others are over the limit of {FOLDING_ROOM}"
            )
        results = tuple(self.constant(a, v.dtype) for a, v in zip(arrays, node.outputs, strict=True))
        self._room = room  # so these constants earn none
        return results

    def recall(self, key: Hashable) -> tuple[Value, ...] | None:
        """What this scope, or one around it, has already built under this key."""
        for scope in self.scopes:
            if (known := scope.known.get(key)) is not None:
                return known
        return None

    def constant(self, elements: Any, dtype: DType | None = None) -> Value:
        """A tensor of numbers or of dimensions. An array is not copied, so leave it unchanged."""
        array: Array = np.asarray(elements)
        if array.dtype == object and dtype is not DType.STRING:
            flat = array.ravel().tolist()
            if any(isinstance(element, Expr) for element in flat):
                return self.emit(Sizes(tuple(flat), array.shape, dtype or DType.INT64))
            if flat and all(isinstance(element, int) for element in flat):
                array = Sizes(tuple(flat), array.shape, dtype or DType.INT64).evaluate()
        with np.errstate(all="ignore"):
            array = array.astype((dtype or DType.of(array.dtype)).numpy, copy=False)
        if array.nbytes > _MERGED_CONSTANT_BYTES or array.dtype == object:
            return self.emit(Constant(array))
        key = array.dtype, array.shape, array.tobytes()
        known = self.scopes[-1].known
        if key not in known:
            known[key] = self.emit_all(Constant(array))
        return known[key][0]

    def copy(self, node: Node, inputs: Sequence[Value], op: Op | None = None) -> tuple[Value, ...]:
        """Add a node of another graph, on new inputs."""
        op = op or node.op
        if isinstance(op, Constant) and op.array.nbytes <= _MERGED_CONSTANT_BYTES:
            return (self.constant(op.array, node.output.dtype),)
        if isinstance(op, Sizes):
            return (self.constant(np.array(op.values, object).reshape(op.shape), op.dtype),)
        return self.emit_all(op, *inputs)

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Add a copy of a graph's nodes, with the symbols that it binds taken from `inputs`."""
        values = dict(zip(graph.inputs, inputs, strict=True))
        sizes: dict[Symbol, Dim] = {}
        for formal, actual in values.items():
            if graph.binds and formal.type != actual.type:
                sizes |= dims.match(graph.binds, formal.shape, actual.shape)
        caller = self.origin
        for node in graph.nodes:
            sizes |= {old: Symbol(old.name, old.low, old.high, late=True) for old in node.op.defines}
            self.origin = node.origin or caller
            results = self.copy(node, [values[value] for value in node.inputs], node.op.substituted(sizes))
            values.update(zip(node.outputs, results, strict=True))
        self.origin = caller
        return [values[value] for value in graph.outputs]

    def require(
        self, a: Dim, relation: Literal["==", "<="], b: Dim, message: str, *shown: Dim, guard: bool = False
    ) -> None:
        """Refuse the model if `a relation b` is false, and check at run time if that is unknown.

        `message` is a format string for `shown`, so keep names from the model out of it.
        """
        is_equality = relation == "=="
        if a == b or (not is_equality and dims.known_le(a, b)):
            return
        if dims.known_le(b + 1, a) or (is_equality and dims.known_le(a + 1, b)):
            raise ModelError(message.format(*shown))
        self.emit_all(Require(a, relation, b, message, shown, guard))

    def assume(self, dim: Dim, usual: int | None = None) -> int:
        """The value that `dim` has in the example, or else `usual`, with a guard that it keeps it."""
        if isinstance(dim, int):
            return dim
        example = self.example_of(self.constant(dim))
        value = usual if example is None else int(example)
        if value is None and self.examples:
            raise ModelError(f"the code depends on the value of {dim}, which changes during a run")
        if value is None:
            raise NeedsExample(f"the code depends on the value of {dim}")
        self.require(dim, "==", value, "this code is for a value of {}, not {}", value, dim, guard=True)
        return value

    def example_of(self, value: Value) -> Any | None:
        """What `value` is for the example inputs: None if there are none, or it differs between trips."""
        if not self.examples:
            return None
        if value.data is not None:
            return value.data
        if isinstance(op := value.producer.op, Sizes) and op.uses <= set(self.scopes[0].binds):
            sizes: Bindings = {}  # spares a walk over the whole graph
            bind_sizes(op.uses, list(self.examples), list(self.examples.values()), sizes)
            return op.run(sizes, ())
        nodes = [node for scope in self.scopes for node in scope.nodes]
        graph = Graph(tuple(self.examples), nodes, (value,), tuple(self.scopes[0].binds))
        graph = graph.pruned(keep_checks=False)
        read = {value, *(operand for node in graph.nodes for operand in node.inputs)}
        if graph.free_symbols or any(not read.isdisjoint(scope.inputs) for scope in self.scopes[1:]):
            return None
        return run_graph(graph, list(self.examples.values()))[0]


def _is_copied(value: Value) -> bool:
    return isinstance(value.producer.op, Constant | Sizes)


def _new_node(op: Op, inputs: tuple[Value, ...], builder: GraphBuilder | None, origin: Origin) -> Node:
    types = op.result_types(*(value.type for value in inputs))
    outputs = tuple(Value(type, builder) for type in types)
    node = Node(op, inputs, outputs, origin)
    for value in outputs:
        value.producer = node
    if isinstance(op, Constant):
        node.output.data = op.array
    return node
