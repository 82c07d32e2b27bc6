"""Compiles the ONNX models of a profile into its graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.batching import over_documents
from graphkiln.frontends.vespa.language.parser import parse
from graphkiln.frontends.vespa.language.printer import feature_name
from graphkiln.frontends.vespa.language.steps import Steps
from graphkiln.frontends.vespa.language.syntax import Call, Expression, Literal
from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.named import DOCUMENTS, Named, Sizes, from_sorted, hidden_sizes, to_sorted
from graphkiln.frontends.vespa.profiles.profile import OnnxModel, Profile
from graphkiln.ir import DType, Module, TensorType, Value
from graphkiln.ops import Builder

_NARROW_CELLS = {DType.INT8: "int8", DType.BFLOAT16: "bfloat16"}


class ModelReader(Protocol):
    """The ONNX frontend, which this one may not import."""

    def input_names(self, path: Path) -> list[str]: ...

    def lower(self, path: Path, shapes: Mapping[str, Sequence[int]]) -> Module: ...


class _Results(NamedTuple):
    outputs: dict[str, Value]  # by the profile's names for them
    documents: Sizes  # their leading axis, if they have one


class Models:
    """Adds each model to the graph once. `lower` gives the value of an expression that an input reads."""

    def __init__(
        self, g: Builder, profile: Profile, reader: ModelReader, lower: Callable[[Expression], Steps[Named]]
    ) -> None:
        self._g, self._profile, self._reader, self._lower = g, profile, reader, lower
        self._results: dict[OnnxModel, _Results | None] = {}  # None while its inputs are being lowered

    def output(self, node: Call) -> Steps[Named]:
        """For `onnx(name).output`, or the older `onnx("file", "output")`."""
        name, *rest = (feature_name(argument).strip("\"'") for argument in node.arguments)
        if isinstance(node.arguments[0], Literal):
            file = name if self._profile.path(name).exists() else f"models/{name}"
            self._profile.models.setdefault(name, OnnxModel(file))
        if (model := self._profile.models.get(name)) is None or not model.file:
            raise ModelError(f"there is no onnx-model {name} with a file")
        if model not in self._results:
            self._results[model] = None
            self._results[model] = yield self._add(model, node)
        if (results := self._results[model]) is None:
            raise ModelError(f"onnx-model {name} reads its own output")
        wanted = node.output[1:] or (_identifier(rest[-1]) if rest else next(iter(results.outputs)))
        if wanted not in results.outputs:
            raise ModelError(f"onnx-model {name} has no output {wanted}; it has {', '.join(results.outputs)}")
        return _as_tensor(self._g, results.outputs[wanted], results.documents)

    def _add(self, model: OnnxModel, node: Call) -> Steps[_Results]:
        path, inputs = self._profile.path(model.file), {}
        for name in self._reader.input_names(path):
            text = model.inputs.get(name) or model.inputs.get(_identifier(name))
            inputs[name] = yield self._lower(parse(text) if text else Call(node.at, _identifier(name)))
            if (type := inputs[name].type).mapped:
                raise ModelError(f"input {name!r} of {path.name} must be a dense tensor, not {type}")
        outputs = _run_model(self._g, self._reader, path, inputs)
        renamed = {model.outputs.get(name, _identifier(name)): value for name, value in outputs.items()}
        return _Results(renamed, hidden_sizes(*inputs.values()))


def _identifier(name: str) -> str:
    """What Vespa calls an input or an output that the profile does not name."""
    return re.sub(r"[^\w@$]", "_", name, flags=re.ASCII)


def _run_model(g: Builder, reader: ModelReader, path: Path, inputs: Mapping[str, Named]) -> dict[str, Value]:
    """Each input's dimensions, in Vespa's order, are the model's axes."""
    module = reader.lower(path, {name: x.type.shape for name, x in inputs.items()})
    operands = []
    for formal in module.graph.inputs:
        x = inputs[formal.name]
        operands.append(g.cast(to_sorted(g, x, hidden_sizes(x)), formal.dtype))
    for name, output in zip(module.output_names, module.graph.outputs, strict=True):
        if not (isinstance(output.type, TensorType) and output.type.is_static):
            raise ModelError(f"output {name!r} of {path.name} is {output.type}, not a tensor of fixed shape")
    if documents := hidden_sizes(*inputs.values()):
        results = over_documents(g, module.graph, operands, documents[DOCUMENTS])
    else:
        results = g.inline(module.graph, operands)
    return dict(zip(module.output_names, results, strict=True))


def _as_tensor(g: Builder, output: Value, outer: Sizes) -> Named:
    """A model's output, whose dimensions are d0, d1 and so on."""
    own = {f"d{axis}": size for axis, size in enumerate(output.shape[len(outer) :]) if isinstance(size, int)}
    is_wide = output.dtype.bits > 16 and output.dtype is not DType.FLOAT32
    cell = _NARROW_CELLS.get(output.dtype, "double" if is_wide else "float")
    type = Type.of(cell, own.items())
    order = [*range(len(outer)), *(len(outer) + list(own).index(name) for name in type.names)]
    return from_sorted(g, g.cast(g.transpose(output, order), type.dtype), type, outer)
