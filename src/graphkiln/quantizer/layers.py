"""Reads a model, and finds the weights that can be quantised."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

import onnx
from google.protobuf.message import EncodeError
from onnx import helper, numpy_helper, version_converter

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx import read_model
from graphkiln.frontends.onnx.loading import load_with_data
from graphkiln.ir import Array

STANDARD = ("", "ai.onnx")


@dataclass
class Weight:
    """An initializer. `axis` is that of its layers' outputs, or of a table's rows."""

    tensor: onnx.TensorProto
    axis: int
    layers: list[onnx.NodeProto] = field(default_factory=list)  # all that read it, but for Gather
    is_outermost: bool = False  # a table or a last layer, where rounding hurts most

    @property
    def name(self) -> str:
        return str(self.tensor.name)

    @property
    def array(self) -> Array:
        return numpy_helper.to_array(self.tensor)


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def load(model: str | os.PathLike[str] | bytes | onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """A copy that holds its own data, in `opset` or later, whose constants are all plain initializers."""
    read_model(model)  # explains what is wrong with a bad one
    proto = onnx.ModelProto()
    if isinstance(model, str | os.PathLike):
        proto = load_with_data(model)
    elif isinstance(model, onnx.ModelProto):
        proto.CopyFrom(model)
    else:
        proto.ParseFromString(bytes(model))
    if any(x.domain in STANDARD and x.version < opset for x in proto.opset_import):
        proto = _upgraded(proto, opset)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    proto.ir_version, graph = max(proto.ir_version, needed), proto.graph
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and (value := attribute(node, "value", None)) and len(value.dims) > 1:
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]
    constants = {tensor.name for tensor in graph.initializer if len(tensor.dims) > 1}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in constants:
            del graph.input[index]
    return proto


def _upgraded(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, ValueError, EncodeError, version_converter.ConvertError) as error:
        raise ModelError(
            f"this mode needs opset {opset}, and onnx cannot convert the model: {error}"
        ) from None


def find_weights(graph: onnx.GraphProto) -> list[Weight]:
    """In the main graph. A matrix that is read through a Transpose counts too."""
    floats = (x for x in graph.initializer if x.data_type == onnx.TensorProto.FLOAT and 0 not in x.dims)
    sources = {x.name: (x, False) for x in floats if len(x.dims) > 1}
    weights: dict[str, Weight] = {}
    outputs = {value.name for value in graph.output}
    for node in (node for node in graph.node if node.domain in STANDARD):
        position = int(node.op_type in ("MatMul", "Gemm", "Conv"))
        if len(node.input) <= position or node.input[position] not in sources:
            continue
        tensor, is_transposed = sources[node.input[position]]
        if node.op_type != "Conv" and len(tensor.dims) != 2:
            continue
        if node.op_type == "Transpose" and attribute(node, "perm", [1, 0]) == [1, 0]:
            sources[node.output[0]] = tensor, not is_transposed
        elif (axis := _output_axis(node)) is not None:
            weight = weights.setdefault(tensor.name, Weight(tensor, axis ^ is_transposed))
            weight.is_outermost |= node.op_type == "Gather" or (
                node.output[0] in outputs and len(weights) > 1
            )
            if position and weight.axis == axis ^ is_transposed:
                weight.layers.append(node)
    return list(weights.values())


def _output_axis(node: onnx.NodeProto) -> int | None:
    if node.op_type in ("MatMul", "Gemm"):
        return 0 if attribute(node, "transB", 0) else 1
    return (
        0 if node.op_type == "Conv" or (node.op_type == "Gather" and not attribute(node, "axis", 0)) else None
    )
