"""What a session says of its model: the inputs, the outputs and the metadata."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.signature import Spec

if TYPE_CHECKING:
    from onnx import ModelProto

Axes: TypeAlias = list[int | str | None]

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_UNNAMED_AXIS = re.compile(r".*\[\d+\]")  # graphkiln calls one after its place, as in "x[0]"


@dataclass
class NodeArg:
    name: str
    type: str
    shape: Axes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeArg) and all(
            getattr(self, field) == getattr(other, field) for field in ("name", "type", "shape")
        )

    def __hash__(self) -> int:
        return hash(self.name)


class _Output(NodeArg):
    """Its shape takes a reading of the model, and most clients want only its name."""

    def __init__(self, name: str, type: str, find_shape: Callable[[], Axes]) -> None:
        self.name, self.type, self._find_shape = name, type, find_shape

    @cached_property
    def shape(self) -> Axes:  # type: ignore[override]
        return self._find_shape()

    def __repr__(self) -> str:
        return repr(NodeArg(self.name, self.type, self.shape))

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeArg, (self.name, self.type, self.shape)


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def tensor_type(dtype_name: str) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype_name, dtype_name.replace('_', ''))})"


def dtype_name(type_text: str) -> str:
    name = type_text.removeprefix("tensor(").removesuffix(")")
    return next((ours for ours, theirs in _TYPE_NAMES.items() if theirs == name), name)


class Describer:
    """Reads the model at most once, and only for what a compiled program does not know."""

    def __init__(self, model: Path | bytes) -> None:
        self._model = model

    def input(self, name: str, spec: Spec) -> NodeArg:
        return NodeArg(name, self._type(name, spec), _axes(spec))

    def output(self, name: str, spec: Spec) -> NodeArg:
        return _Output(name, self._type(name, spec), lambda: self._output_axes(name, spec))

    def metadata(self) -> ModelMetadata:
        model = self._outline
        names = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
        return ModelMetadata(*names, model.model_version, {x.key: x.value for x in model.metadata_props})

    @cached_property
    def _outline(self) -> ModelProto:
        """The model without its nodes and weights."""
        from graphkiln.compat._external_data import load_proto  # slow to import

        model = load_proto(self._model)
        for field in ("node", "initializer", "sparse_initializer", "value_info"):
            model.graph.ClearField(field)
        model.ClearField("functions")
        return type(model).FromString(model.SerializeToString())  # only a copy lets go of their memory

    def _output_axes(self, name: str, spec: Spec) -> Axes:
        """An open axis has the model's name for it. Clients work out sizes from names such as "n + 1"."""
        inferred = _axes(spec)
        if all(isinstance(axis, int) for axis in inferred):
            return inferred
        with suppress(ModelError, StopIteration):  # the file has since been deleted or replaced
            output = next(value for value in self._outline.graph.output if value.name == name)
            if len(declared := output.type.tensor_type.shape.dim) == len(inferred):
                return [
                    ours if isinstance(ours, int) else theirs.dim_param or max(theirs.dim_value, 0) or ours
                    for ours, theirs in zip(inferred, declared, strict=True)
                ]
        return inferred

    def _type(self, name: str, spec: Spec) -> str:
        text = tensor_type(spec.type_name)
        if spec.kind.endswith("map"):
            text = f"map({self._key_type(name)},{text})"
        for word, wrapper in (("sequence", "seq"), ("optional", "optional")):
            text = f"{wrapper}({text})" if word in spec.kind else text
        return text

    def _key_type(self, name: str) -> str:
        from onnx import TensorProto

        graph = self._outline.graph
        declared = next(value.type for value in (*graph.input, *graph.output) if value.name == name)
        keys = declared.map_type.key_type or declared.sequence_type.elem_type.map_type.key_type
        return TensorProto.DataType.Name(keys).lower()


def _axes(spec: Spec) -> Axes:
    return [None if _UNNAMED_AXIS.fullmatch(str(axis)) else axis for axis in spec.shape or ()]
