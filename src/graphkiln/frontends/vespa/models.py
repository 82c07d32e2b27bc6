"""Compiles the ONNX models of a profile into its graph."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.batching import over_documents
from graphkiln.frontends.vespa.tensors import DOCUMENTS, Tensor, from_sorted, hidden_sizes, to_sorted
from graphkiln.frontends.vespa.types import Type
from graphkiln.ir import DType, Module, TensorType, Value
from graphkiln.ops import Builder


class ModelReader(Protocol):
    """The ONNX frontend, which this one may not import."""

    def input_names(self, path: Path) -> list[str]: ...

    def lower(self, path: Path, shapes: Mapping[str, Sequence[int]]) -> Module: ...


def identifier(name: str) -> str:
    """What Vespa calls an input or an output that the profile does not name."""
    return re.sub(r"[^\w@$]", "_", name, flags=re.ASCII)


def run_model(g: Builder, reader: ModelReader, path: Path, inputs: Mapping[str, Tensor]) -> dict[str, Value]:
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


def as_tensor(g: Builder, output: Value, inputs: Sequence[Tensor]) -> Tensor:
    """A model's output, whose dimensions are d0, d1 and so on."""
    outer = hidden_sizes(*inputs)
    own = {f"d{axis}": size for axis, size in enumerate(output.shape[len(outer) :]) if isinstance(size, int)}
    is_wide = output.dtype.bits > 16 and output.dtype is not DType.FLOAT32
    cell = {DType.INT8: "int8", DType.BFLOAT16: "bfloat16"}.get(
        output.dtype, "double" if is_wide else "float"
    )
    type = Type.of(cell, own.items())
    order = [*range(len(outer)), *(len(outer) + list(own).index(name) for name in type.names)]
    return from_sorted(g, g.cast(g.transpose(output, order), type.dtype), type, outer)
