"""The last resort for nodes that no code can serve, since a rank or an axis changes during a run.

Such nodes are imported anew on every run, by a builder that computes as it goes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphkiln.errors import GuardFailed, NeedsExample
from graphkiln.ir import Node, OptionalType, Require, SequenceType, TensorType, Type, Value
from graphkiln.ir.op import symbols_in
from graphkiln.ir.types import UnrankedType
from graphkiln.ops import Builder, Loop
from graphkiln.ops.eager import EagerBuilder, content_of
from graphkiln.ops.opaque import Opaque, OpenTensor

Importing: TypeAlias = Callable[[Builder, Mapping[str, Value]], list[Value]]


def try_guesses(g: Builder, nodes: Sequence[Node]) -> None:
    """Code in a loop may assume that every trip is like the first. Raises `GuardFailed` if one is not."""
    for node in nodes:
        inside = (inner for graph in node.subgraphs.values() for inner in graph.walk())
        loops = (inner for inner in (node, *inside) if isinstance(inner.op, Loop))
        if any(_may_be_a_guess(inner) for loop in loops for inner in loop.op.body.walk()):
            g.examples_of(node.outputs)


def _may_be_a_guess(node: Node) -> bool:
    if isinstance(node.op, Require):
        return node.op.guard and not all(symbol.steady for symbol in node.op.uses)
    return type(node.op) is Opaque  # it may check the rank of a sequence's item


def interpret_part(g: Builder, importing: Importing, inputs: Mapping[str, Value]) -> tuple[Value, ...]:
    """The results keep the ranks that they have for the example, so that their readers can be compiled."""
    interpreter = _Interpreter(importing, {name: value.type for name, value in inputs.items()})
    forms = [_form(value.type) for value in interpreter.on_example(g, inputs.values())]

    def interpreted(*contents: Any) -> tuple[Any, ...]:
        results = interpreter.run(EagerBuilder(), contents)
        if [_form(value.type) for value in results] != forms:
            raise GuardFailed("this code is for results of other ranks")
        return tuple(map(content_of, results))

    types = tuple(map(_opened, forms))
    return g.emit_all(Opaque(interpreted, types, tuple(symbols_in(types))), *inputs.values())


def interpret_whole(g: Builder, importing: Importing, inputs: Mapping[str, Value]) -> tuple[Value, ...]:
    """The results are the model's outputs, and so may have any ranks."""
    interpreter = _Interpreter(importing, {name: value.type for name, value in inputs.items()})
    forms = [_form(value.type) for value in interpreter.on_example(g, inputs.values())]

    def interpreted(*contents: Any) -> tuple[Any, ...]:
        return tuple(map(content_of, interpreter.run(EagerBuilder(), contents)))

    types = tuple(UnrankedType(x.dtype) if isinstance(x, TensorType) else x for x in forms)
    return g.emit_all(Opaque(interpreted, types, ()), *inputs.values())


@dataclass(frozen=True)
class _Interpreter:
    importing: Importing
    types: Mapping[str, Type]

    def run(self, eager: EagerBuilder, contents: Iterable[Any]) -> list[Value]:
        pairs = zip(self.types.items(), contents, strict=True)
        return self.importing(eager, {name: eager.holding(x, type) for (name, type), x in pairs})

    def on_example(self, g: Builder, inputs: Iterable[Value]) -> list[Value]:
        contents, eager = g.examples_of(list(inputs)), EagerBuilder()
        if contents is None:
            raise NeedsExample("the code depends on the inputs")
        eager.kinds_run = g.kinds_run
        return self.run(eager, contents)


def _form(type: Type) -> Type:
    """The type without its sizes."""
    if isinstance(type, TensorType):
        return TensorType(type.dtype, (0,) * type.rank)
    if isinstance(type, OptionalType):
        return _optional(_form(type.element))
    return SequenceType(type.element) if isinstance(type, SequenceType) else type


def _opened(form: Type) -> Type:
    if isinstance(form, OptionalType):
        return _optional(_opened(form.element))
    return OpenTensor(form.dtype, (None,) * form.rank).type if isinstance(form, TensorType) else form


def _optional(element: Type) -> OptionalType:
    assert isinstance(element, TensorType | SequenceType)
    return OptionalType(element)
