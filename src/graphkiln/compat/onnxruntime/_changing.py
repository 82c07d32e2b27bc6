"""Applies a session's options to its model: sizes for open axes, and weights from elsewhere."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from graphkiln.compat._external_data import load_proto, reader_for
from graphkiln.compat.onnxruntime._options import ModelChanges
from graphkiln.errors import GraphkilnError, InputError
from graphkiln.frontends.onnx.loading import embed_data, load_with_data
from graphkiln.quantizer.protos import all_graphs, as_files
from graphkiln.runtime.saved import replacing
from graphkiln.support.text import type_of

Source = str | bytes | onnx.ModelProto

_DRAWING = ("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial")


def changed(
    model: str | bytes, changes: ModelChanges, data_folder: str, is_seeded: bool
) -> tuple[Source, dict[str, list[int | None]] | None]:
    """The model to compile, and its `shapes`."""
    proto = load_proto(model)
    if is_seeded:
        _refuse_unseeded_draws(proto)
    shapes = _pinned_shapes(proto.graph, changes)
    if not (_replace_weights(proto.graph, changes) or changes.files or data_folder):
        return model, shapes
    files = {name: memoryview(contents) for name, contents in changes.files.items()}
    return embed_data(proto, reader_for(model, data_folder, files)), shapes


def _refuse_unseeded_draws(model: onnx.ModelProto) -> None:
    graphs = model.graph, *(onnx.GraphProto(node=function.node) for function in model.functions)
    for node in (node for graph in graphs for part in all_graphs(graph) for node in part.node):
        if node.op_type.startswith(_DRAWING) and not any(x.name == "seed" for x in node.attribute):
            where = f"{node.op_type} {node.name or node.output[0]!r}"
            raise GraphkilnError(f"set_seed cannot make {where} repeatable; give the node a `seed` attribute")


def _pinned_shapes(graph: onnx.GraphProto, changes: ModelChanges) -> dict[str, list[int | None]] | None:
    def size_of(axis: onnx.TensorShapeProto.Dimension) -> int | None:
        by_denotation = changes.sizes_by_denotation.get(axis.denotation.lower())
        return changes.sizes_by_name.get(axis.dim_param, by_denotation)

    shapes = {value.name: list(map(size_of, value.type.tensor_type.shape.dim)) for value in graph.input}
    return {name: sizes for name, sizes in shapes.items() if set(sizes) - {None}} or None


def _replace_weights(graph: onnx.GraphProto, changes: ModelChanges) -> bool:
    """Tells whether there were any."""
    given = changes.shared_weights | changes.external_weights
    stored = [tensor for part in all_graphs(graph) for tensor in part.initializer if tensor.name in given]
    if unknown := changes.external_weights.keys() - {tensor.name for tensor in stored}:
        raise InputError(f"the model has no initializer {min(unknown)!r}")
    for tensor in stored:
        new = numpy_helper.from_array(array := np.asarray(given[tensor.name]), tensor.name)
        if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
            wanted = f"{onnx.TensorProto.DataType.Name(tensor.data_type).lower()}{list(tensor.dims)}"
            raise InputError(f"initializer {tensor.name!r} must be {wanted}, but is {type_of(array)}")
        tensor.CopyFrom(new)
    return bool(stored)


def write_model(source: Source, path: Path) -> None:
    """For `optimized_model_filepath`. graphkiln's own rewrites have no ONNX form, so none is in the file."""
    if path.suffix == ".ort":
        warnings.warn(f"{path} is not written, since graphkiln lacks that format", stacklevel=2)
        return
    if isinstance(source, str):
        if path.exists() and os.path.samefile(source, path):
            return
        source = load_with_data(source)
    files = {path: [source]} if isinstance(source, bytes) else as_files(source, path)
    for file, pieces in files.items():
        with replacing(file) as stream:
            stream.writelines(pieces)
