"""Values, nodes and graphs."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.ir.dims import Dim, Shape, Symbol
from graphkiln.ir.dtypes import DType
from graphkiln.ir.op import Array, Op, Scoped, substitute_in, symbols_in
from graphkiln.ir.types import TensorType, Type

Operand: TypeAlias = "Value | Dim | float | Array"
Origin: TypeAlias = tuple[str, ...]  # the source nodes that a node came from, each as "Conv 'name'"


def where(origin: Origin) -> str:
    """The start of an error message about a node."""
    return f"{origin[0]}: " if origin else ""


def _binary(function: str, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return self.builder.apply(function, *((other, self) if swapped else (self, other)))

    return method


class Value:
    """A graph's input or a node's result. Python's operators add nodes to the graph being built.

    `==` is identity, so that values can be keys: compare elements with `g.apply("eq", a, b)`.
    """

    __slots__ = ("builder", "data", "name", "producer", "type")
    __array_ufunc__ = None  # makes NumPy defer to the reflected operators

    def __init__(self, type: Type, builder: Any = None, name: str = "") -> None:
        self.type, self.builder, self.name = type, builder, name
        self.producer: Node = _NO_PRODUCER
        self.data: Array | None = None  # the elements, if the value is a constant

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise ModelError(f"expected a tensor, not {self.type}")
        return self.type

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    def __repr__(self) -> str:
        return f"<{self.name or self.producer.op}: {self.type}>"

    def __getitem__(self, key: Any) -> Value:
        return self.builder.subscript(self, key)

    def __iter__(self) -> Iterator[Value]:
        raise TypeError("a value is not iterable")

    def __neg__(self) -> Value:
        return self.builder.apply("neg", self)

    def __invert__(self) -> Value:
        return self.builder.apply("not", self)

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __mod__, __and__, __or__, __xor__ = _binary("mod"), _binary("and"), _binary("or"), _binary("xor")
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)

    def __matmul__(self, other: Value) -> Value:
        return self.builder.matmul(self, other)


@dataclass(eq=False, slots=True)
class Node:
    op: Any  # an `Op`; rules and lowerings are looked up by its class, and then read its fields
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin = ()

    @property
    def output(self) -> Value:
        (value,) = self.outputs
        return value

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: field for name, field in vars(self.op).items() if isinstance(field, Graph)}

    @property
    def where(self) -> str:
        return where(self.origin)


@dataclass(frozen=True)
class Input(Op):
    """Stands as the producer of a graph's inputs, so that patterns need no test for None."""


_NO_PRODUCER = Node(Input(), (), ())


@dataclass(eq=False)
class Graph(Scoped):
    """Nodes in an order that they can run in. A subgraph sees outer symbols, but no outer values."""

    inputs: tuple[Value, ...]
    nodes: list[Node]
    outputs: tuple[Value, ...]
    binds: tuple[Symbol, ...] = ()  # the symbols that are read from the inputs' shapes

    @cached_property
    def free_symbols(self) -> frozenset[Symbol]:  # type: ignore[override]
        used = set(symbols_in(tuple(value.type for value in self.inputs)))
        used.update(*(node.op.uses for node in self.nodes))
        return frozenset(used.difference(self.binds, *(node.op.defines for node in self.nodes)))

    def users(self) -> Mapping[Value, list[Node]]:
        """The nodes that read each value, once for each time they do. Being an output is not counted."""
        users = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs.values():
                yield from subgraph.walk()

    def pruned(self, *, keep_checks: bool = True) -> Graph:
        """Without the nodes that no output needs. A node with no results is a check."""
        values = set(self.outputs)
        symbols = set(symbols_in(tuple(value.type for value in (*self.inputs, *self.outputs))))
        kept = []
        for node in reversed(self.nodes):
            defines = node.op.defines
            is_check = keep_checks and not node.outputs and not defines
            if is_check or not values.isdisjoint(node.outputs) or not symbols.isdisjoint(defines):
                kept.append(node)
                values.update(node.inputs)
                symbols.update(node.op.uses)
        return dataclasses.replace(self, nodes=kept[::-1])

    def substituted(self, values: Mapping[Symbol, Dim]) -> Graph:
        copies: dict[Value, Value] = {}

        def copy(originals: Sequence[Value]) -> tuple[Value, ...]:
            for value in originals:
                if value not in copies:
                    copies[value] = Value(substitute_in(value.type, values), name=value.name)
                    copies[value].data = value.data
            return tuple(copies[value] for value in originals)

        nodes = [
            Node(n.op.substituted(values), copy(n.inputs), copy(n.outputs), n.origin) for n in self.nodes
        ]
        for node in nodes:
            for value in node.outputs:
                value.producer = node
        binds = (values.get(symbol, symbol) for symbol in self.binds)
        kept = tuple(symbol for symbol in binds if isinstance(symbol, Symbol))
        return Graph(copy(self.inputs), nodes, copy(self.outputs), kept)

    def __repr__(self) -> str:
        return f"<{len(self.nodes)} nodes>"
