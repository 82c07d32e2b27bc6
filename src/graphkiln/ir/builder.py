"""Builds graphs node by node, folding constants and merging duplicates as it goes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from graphkiln.errors import InputError, ModelError, NeedsExample
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Expr, Symbol
from graphkiln.ir.dtypes import DType
from graphkiln.ir.folding import FOLDING_ROOM, FOLDING_ROOM_BYTES, FOLDING_ROOM_FACTOR, fold, held_bytes
from graphkiln.ir.graph import Graph, Node, Origin, Value
from graphkiln.ir.interpreter import bind_sizes, run_graph
from graphkiln.ir.intrinsics import Constant, Require, Sizes
from graphkiln.ir.op import Array, Bindings, Op, symbols_in
from graphkiln.ir.scope import Scope, graph_for, new_node
from graphkiln.ir.types import Type

_MERGED_CONSTANT_BYTES = 256


class GraphBuilder:
    """The mechanics of building. `graphkiln.ops.Builder` adds the vocabulary."""

    def __init__(self) -> None:
        self.origin: Origin = ()  # given to each new node
        self.scopes = [Scope()]
        self.examples: dict[Value, Any] | None = None  # the inputs of the run that a variant is built for
        self.kinds_run: set[type[Op]] = set()  # the operators that have been run on them
        self.unrolled: list[int] = []  # the trip being added of each enclosing loop that has no subgraph
        self.has_guessed_a_rank = False  # if so, a node that makes no sense may only show that guess wrong
        self._room = FOLDING_ROOM_BYTES  # that is left for folded results

    def input(self, type: Type, name: str = "", *, binds: Sequence[Symbol] | None = None) -> Value:
        """Add an input to the innermost graph. In the outermost, it binds all its symbols by default."""
        scope = self.scopes[-1]
        if binds is None:
            binds = list(symbols_in(type)) if len(self.scopes) == 1 else []
        scope.binds += [symbol for symbol in dict.fromkeys(binds) if symbol not in scope.binds]
        scope.inputs.append(Value(type, self, name))
        return scope.inputs[-1]

    def inputs_like(self, graph: Graph) -> dict[Value, Value]:
        """Start a copy of a graph: a new input for each of its own, binding the same symbols."""
        self.scopes[-1].binds = list(graph.binds)
        return {value: self.input(value.type, value.name, binds=()) for value in graph.inputs}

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

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """If this block fails, its nodes are taken back, and so none of its checks remain."""
        scope = self.scopes[-1]
        nodes, known = len(scope.nodes), len(scope.known)
        try:
            yield
        except Exception:
            del scope.nodes[nodes:]
            while len(scope.known) > known:
                scope.known.popitem()
            raise

    def emit(self, op: Op, *inputs: Value) -> Value:
        (result,) = self.emit_all(op, *inputs)
        return result

    def emit_all(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        """Add a node with any number of results."""
        key = op, inputs
        if op.pure and (known := self.recall(key)) is not None:
            return known
        node = new_node(op, inputs, self, self.origin)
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
        """The value that `dim` has in the example, or else `usual`, with a guard that it keeps it.

        Inside a loop it is the value on the first trip, which the example may yet prove wrong.
        """
        if isinstance(dim, int):
            return dim
        example = self.example_of(self.constant(dim))
        if example is None:
            example = self._on_first_trip(dim)
        value = usual if example is None else int(example)
        if value is None:
            raise NeedsExample(f"the code depends on the value of {dim}")
        self.require(dim, "==", value, "this code is for a value of {}, not {}", value, dim, guard=True)
        return value

    def example_of(self, value: Value) -> Any | None:
        """What `value` is for the example inputs: None if there are none, or it differs between trips."""
        if self.examples is None:
            return None
        if value.data is not None:
            return value.data
        if isinstance(op := value.producer.op, Sizes) and op.uses <= set(self.scopes[0].binds):
            sizes: Bindings = {}  # spares a walk over the whole graph
            bind_sizes(op.uses, list(self.examples), list(self.examples.values()), sizes)
            return op.run(sizes, ())
        results = self.examples_of([value])
        return results and results[0]

    def examples_of(self, values: Sequence[Value]) -> list[Any] | None:
        return None if self.examples is None else self._computed(values, self.examples)

    def note_run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.kinds_run.add(type(node.op))
            for subgraph in node.subgraphs.values():
                self.note_run(subgraph.nodes)

    def _computed(self, values: Sequence[Value], given: Mapping[Value, Any]) -> list[Any] | None:
        if (graph := graph_for(values, self.scopes, given)) is None:
            return None
        self.note_run(graph.nodes)
        return run_graph(graph, list(given.values()))

    def _on_first_trip(self, dim: Expr) -> Any | None:
        """None also for a function of a loop's counter, which the first trip says little about."""
        if self.examples is None or any(s.counter and s.counter[0] in dim.symbols for s in self.scopes):
            return None
        given = dict(self.examples)
        try:
            for scope in self.scopes:
                if scope.first_inputs and (first := self._computed(scope.first_inputs, given)):
                    given.update(zip(scope.inputs, first, strict=True))
            results = self._computed([self.constant(dim)], given)
        except (InputError, ValueError):  # the example may not reach that trip
            return None
        return results and results[0]
