"""Reads, copies and walks ONNX's own messages."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import onnx
from google.protobuf.message import EncodeError
from onnx import external_data_helper, helper, version_converter

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx import read_model
from graphkiln.frontends.onnx.loading import load_with_data

STANDARD = ("", "ai.onnx")

_MOST_INLINE_BYTES = 1800 << 20  # a message holds 2 GiB
_ALIGNMENT = 4096
_Message = TypeVar("_Message", onnx.ModelProto, onnx.GraphProto, onnx.NodeProto, onnx.TensorProto)


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [field.g for field in node.attribute if field.HasField("g")]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and those inside it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def replaced(message: _Message, **fields: Any) -> _Message:
    """A copy with some other fields. The old ones, which may hold gigabytes, are not copied."""
    return type(message)(**({field.name: value for field, value in message.ListFields()} | fields))


def load(model: str | os.PathLike[str] | bytes | onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """A copy that holds its own data, in `opset` or later, whose weights are all plain initializers."""
    read_model(model)  # explains what is wrong with a bad one
    if isinstance(model, str | os.PathLike):
        proto = load_with_data(model)
    else:
        proto = replaced(model) if isinstance(model, onnx.ModelProto) else onnx.load_from_string(bytes(model))
    _gather_constants(proto.graph)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    proto.ir_version = max(proto.ir_version, needed)
    if any(x.domain in STANDARD and x.version < opset for x in proto.opset_import):
        _upgrade(proto, opset)
    return proto


def names_defined(graph: onnx.GraphProto) -> list[str]:
    """Not those inside its subgraphs."""
    results = (name for node in graph.node for name in node.output)
    return [*{x.name for x in (*graph.input, *graph.initializer)}, *results]


def _take_tensors(graph: onnx.GraphProto, is_main: bool) -> Iterator[onnx.TensorProto]:
    """Removes what may be weights, to be held as initializers of the main graph."""
    ports = set() if is_main else {x.name for x in (*graph.input, *graph.output)}  # these must be its own
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        value = node.op_type == "Constant" and attribute(node, "value", None)
        if value and len(value.dims) > 1 and node.output[0] not in ports:
            yield replaced(value, name=node.output[0])
            del graph.node[index]
    for index in reversed(range(0 if is_main else len(graph.initializer))):
        if len(graph.initializer[index].dims) > 1 and graph.initializer[index].name not in ports:
            yield graph.initializer.pop(index)


def _rename_reads(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    own = set(names_defined(graph))  # a name that it defines again is another value
    names = {old: new for old, new in names.items() if old not in own}
    for value in graph.output:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for inner in subgraphs(node):
            _rename_reads(inner, names)


def _gather_constants(graph: onnx.GraphProto) -> None:
    """Two branches may use one name for different weights, so all but the last of those get a new one."""
    definitions = Counter(name for each in all_graphs(graph) for name in names_defined(each))
    graph.initializer.extend(_take_tensors(graph, is_main=True))
    for inner in [*all_graphs(graph)][1:]:
        names = {}
        for tensor in _take_tensors(inner, is_main=False):
            definitions[old := tensor.name] -= 1
            while definitions[tensor.name]:
                tensor.name = names[old] = f"{tensor.name}_"
            definitions[tensor.name] += 1
            graph.initializer.append(tensor)
        if names:
            _rename_reads(inner, names)
    constants = {tensor.name for tensor in graph.initializer if len(tensor.dims) > 1}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in constants:
            del graph.input[index]


def _upgrade(model: onnx.ModelProto, opset: int) -> None:
    """The converter takes no model over 2 GB, so it is shown the weights as inputs."""
    graph = model.graph
    small = [x for x in graph.initializer if len(x.dims) < 2]
    weights = [
        helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer if x.dims[1:]
    ]
    outline = replaced(model, graph=replaced(graph, initializer=small, input=[*graph.input, *weights]))
    try:
        converted = version_converter.convert_version(outline, opset)
    except (RuntimeError, ValueError, EncodeError, version_converter.ConvertError) as error:
        raise ModelError(
            f"this mode needs opset {opset}, and onnx cannot convert the model: {error}"
        ) from None
    known = {x.name for x in small}
    graph.initializer.extend(x for x in converted.graph.initializer if x.name not in known)
    del graph.node[:], model.opset_import[:], model.functions[:]
    graph.node.extend(converted.graph.node)
    model.opset_import.extend(converted.opset_import)
    model.functions.extend(converted.functions)


def as_files(model: onnx.ModelProto, path: Path) -> dict[Path, Iterable[bytes]]:
    """The pieces of each file to write. Weights too large for one message move out of it, to a second."""
    weights = [x for x in model.graph.initializer if x.dims[1:] and x.HasField("raw_data")]
    if sum(len(x.raw_data) for x in weights) <= _MOST_INLINE_BYTES:
        return {path: [model.SerializeToString()]}
    data, pieces, offset = path.with_name(f"{path.name}.data"), [], 0
    for weight in weights:
        pieces += [contents := weight.raw_data, padding := bytes(-len(contents) % _ALIGNMENT)]
        external_data_helper.set_external_data(weight, data.name, offset, len(contents))
        weight.ClearField("raw_data")
        offset += len(contents) + len(padding)
    return {data: pieces, path: [model.SerializeToString()]}
