"""Values that may be absent."""

from __future__ import annotations

from typing import Any

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.onnx.declarations import Declared
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import OptionalType, SequenceType, TensorType, Value
from graphkiln.ops import Builder
from graphkiln.ops.containers import MakeOptional
from graphkiln.ops.control import TRUTH
from graphkiln.ops.opaque import interpret


@importer("Optional")
def optional(g: Builder, x: Value | None = None, *, type: Declared | None = None) -> Value:
    if x is not None:
        element = x.type
    elif type is not None:
        element = type.type_with(tuple(axis if isinstance(axis, int) else 0 for axis in type.shape or ()))
    else:
        raise ModelError("it needs an input or a type")
    if not isinstance(element, TensorType | SequenceType):
        raise ModelError(f"an optional holds a tensor or a sequence, not {element}")
    if x is None and isinstance(element, SequenceType):
        element = SequenceType(element.element, is_empty=True)
    return g.emit(MakeOptional(element), *([x] if x else []))


@importer("OptionalHasElement")
def has_element(g: Builder, x: Value | None = None) -> Value:
    if x is None or not isinstance(x.type, OptionalType):
        return g.constant(x is not None)
    if isinstance(x.producer.op, MakeOptional):
        return g.constant(bool(x.producer.inputs))
    return interpret(g, _is_present, [x], TRUTH)[0]


@importer("OptionalGetElement")
def get_element(g: Builder, x: Value) -> Value:
    if not isinstance(x.type, OptionalType):
        return x
    if isinstance(x.producer.op, MakeOptional) and x.producer.inputs:
        return x.producer.inputs[0]
    return interpret(g, _content, [x], x.type.element)[0]


def _is_present(content: Any) -> bool:
    return content is not None


def _content(content: Any) -> Any:
    if content is None:
        raise InputError("the optional value is empty")
    return content
