"""Finds the weights that can be quantised."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx
from onnx import numpy_helper

from graphkiln.ir import Array
from graphkiln.quantizer.protos import STANDARD, all_graphs, attribute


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


def find_weights(main: onnx.GraphProto) -> list[Weight]:
    """The main graph's, whichever graph reads them. A matrix that is read through a Transpose counts too."""
    floats = (x for x in main.initializer if x.data_type == onnx.TensorProto.FLOAT and 0 not in x.dims)
    sources = {x.name: (x, False) for x in floats if len(x.dims) > 1}
    weights: dict[str, Weight] = {}
    outputs = {value.name for graph in all_graphs(main) for value in graph.output}
    for node in (node for graph in all_graphs(main) for node in graph.node if node.domain in STANDARD):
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
            is_last_layer = node.output[0] in outputs and len(weights) > 1
            weight.is_outermost |= node.op_type == "Gather" or is_last_layer
            if position and weight.axis == axis ^ is_transposed:
                weight.layers.append(node)
    return list(weights.values())


def _output_axis(node: onnx.NodeProto) -> int | None:
    if node.op_type in ("MatMul", "Gemm"):
        return 0 if attribute(node, "transB", 0) else 1
    is_table = node.op_type == "Gather" and attribute(node, "axis", 0) == 0
    return 0 if node.op_type == "Conv" or is_table else None
