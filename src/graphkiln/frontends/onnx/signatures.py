"""Checks a node's inputs and attributes against its importer's signature."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import Importer, NodeInfo
from graphkiln.frontends.onnx.support import schema_of
from graphkiln.frontends.onnx.syntax import Call
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder

_Parameter = inspect.Parameter
_STORED_AS: dict[Any, Any] = {float: (float, int), bool: int}  # what a model may hold for such a parameter
_ONNX_TERMS = {"ndarray": "a tensor", "Subgraph": "a graph", "Declared": "a type"}


class Signature:
    def __init__(self, importer: Importer) -> None:
        self._importer = importer
        parameters = list(inspect.signature(importer, eval_str=True).parameters.values())[1:]
        self._takes_node = any(parameter.name == "node" for parameter in parameters)
        parameters = [parameter for parameter in parameters if parameter.name != "node"]
        self._inputs = [p for p in parameters if p.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self.optional_inputs = [
            position
            for position, p in enumerate(self._inputs)
            if p.default is None or _fits(None, p.annotation)
        ]
        self._more_inputs = next((p for p in parameters if p.kind is _Parameter.VAR_POSITIONAL), None)
        self._attributes = {p.name: p for p in parameters if p.kind is _Parameter.KEYWORD_ONLY}
        self._float32_defaults = {  # as ONNX holds any attribute; only float64 shows the difference
            name: float(np.float32(p.default))
            for name, p in self._attributes.items()
            if type(p.default) is float
        }
        self._takes_any_attribute = any(p.kind is _Parameter.VAR_KEYWORD for p in parameters)

    def invoke(
        self, g: Builder, call: Call, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> Any:
        keywords = self._checked_attributes(call, attributes)
        if any(x and getattr(x.type, "dtype", None) is DType.FLOAT64 for x in inputs[:1]):
            keywords = self._float32_defaults | keywords
        if self._takes_node:
            keywords["node"] = NodeInfo(call.operator, call.opset, call.wanted, sum(map(bool, call.outputs)))
        return self._importer(g, *self._checked_inputs(list(inputs)), **keywords)

    def _checked_inputs(self, inputs: list[Value | None]) -> list[Value | None]:
        surplus = inputs[len(self._inputs) :]
        if self._more_inputs is None:
            if any(surplus):
                raise ModelError(f"it takes at most {len(self._inputs)} inputs")
            del inputs[len(self._inputs) :]
        elif None in surplus and self._more_inputs.annotation is Value:
            raise ModelError(f"input {inputs.index(None, len(self._inputs))} is missing")
        inputs += [None] * (len(self._inputs) - len(inputs))
        for position, (parameter, value) in enumerate(zip(self._inputs, inputs, strict=False)):
            if value is None and position not in self.optional_inputs:
                raise ModelError(f"input {position} ({parameter.name}) is missing")
        return inputs

    def _checked_attributes(self, call: Call, attributes: Mapping[str, Any]) -> dict[str, Any]:
        keywords = {}
        for name, value in attributes.items():
            if parameter := self._attributes.get(name):
                if not _fits(value, parameter.annotation):
                    wanted = _describe(parameter.annotation)
                    raise ModelError(f"attribute {name!r} must be {wanted}, not {value!r:.80}")
                keywords[name] = value
            elif self._takes_any_attribute:
                keywords[name] = value
            elif not _is_harmless(call, name):
                raise ModelError(f"it has no attribute {name!r} in opset {call.opset}")
        for name, parameter in self._attributes.items():
            if name not in keywords and parameter.default is _Parameter.empty:
                raise ModelError(f"attribute {name!r} is missing")
        return keywords


signature_of = cache(Signature)


def _is_harmless(call: Call, name: str) -> bool:
    """An importer omits the standard attributes that do not change the result. `__` marks a tool's own."""
    schema = schema_of(call)
    return name.startswith("__") or (schema is not None and name in schema.attributes)


def _fits(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in (Any, _Parameter.empty):
        return True
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return isinstance(value, str | int) and value in arguments
    if origin in (list, tuple, Sequence):  # a list's items all have one type
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value[:1])
    return isinstance(value, _STORED_AS.get(annotation, origin or annotation))


def _describe(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(_describe(option) for option in arguments if option is not types.NoneType)
    if origin is Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    if origin in (list, tuple, Sequence):
        return f"a list of {_describe(arguments[0])}"
    name = (origin or annotation).__name__
    return _ONNX_TERMS.get(name, name)
