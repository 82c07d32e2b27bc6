"""A builder that computes each node as it is added, which makes any importer an interpreter."""

from __future__ import annotations

from typing import Any

from graphkiln.ir import Bindings, Constant, DType, Op, OptionalType, SequenceType, TensorType, Type, Value
from graphkiln.ir.interpreter import run_node
from graphkiln.ir.scope import new_node
from graphkiln.ops.builder import Builder
from graphkiln.ops.containers import MAX_LISTED_ITEMS, MakeOptional, MakeSequence
from graphkiln.ops.opaque import Opaque


class EagerBuilder(Builder):
    """Every tensor outside a subgraph is a constant, so ranks, axes and conditions are always known."""

    def __init__(self) -> None:
        super().__init__()
        self.examples = {}
        self._sizes: Bindings = {}

    def emit_all(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if len(self.scopes) > 1:
            return super().emit_all(op, *inputs)
        self.scopes[0].known.clear()  # or a long loop would keep all its small constants
        node = new_node(op.with_sizes(self._sizes), inputs, self, self.origin)
        if isinstance(op, Constant | MakeSequence | MakeOptional):
            return node.outputs
        self.note_run([node])
        results = run_node(node, [content_of(value) for value in inputs], self._sizes)
        return tuple(self.holding(x, value.type) for x, value in zip(results, node.outputs, strict=True))

    def example_of(self, value: Value) -> Any | None:
        is_computed = value.data is not None or len(self.scopes) == 1
        return content_of(value) if is_computed else super().example_of(value)

    def holding(self, content: Any, type: Type) -> Value:
        """The value of an array, a list, a dict or None. Its sizes are its own, and not those of `type`."""
        if isinstance(type, TensorType):
            return self.constant(content, type.dtype)
        if isinstance(type, OptionalType):
            if content is None:
                return self.emit(MakeOptional(_emptied(type.element)))
            element = self.holding(content, type.element)
            assert isinstance(element.type, TensorType | SequenceType)
            return self.emit(MakeOptional(element.type), element)
        if isinstance(type, SequenceType):
            if isinstance(dtype := type.element, DType) and len(content) <= MAX_LISTED_ITEMS:
                return self.emit(MakeSequence(dtype), *(self.constant(item, dtype) for item in content))
            type = SequenceType(type.element)
        return new_node(Opaque(lambda: content, (type,), ()), (), self, self.origin).output


def content_of(value: Value) -> Any:
    """Of a value that an `EagerBuilder` has made."""
    if value.data is not None:
        return value.data
    return run_node(value.producer, [content_of(item) for item in value.producer.inputs], {})[0]


def _emptied(type: TensorType | SequenceType) -> TensorType | SequenceType:
    if isinstance(type, SequenceType):
        return SequenceType(type.element, is_empty=True)
    return TensorType(type.dtype, (0,) * type.rank)
