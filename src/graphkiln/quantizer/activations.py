"""Chooses the activations that become 8 bits wide."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import onnx
from onnx import numpy_helper

from graphkiln.quantizer.layers import Weight
from graphkiln.quantizer.protos import attribute


class Activation(NamedTuple):
    range_from: str  # the tensor whose range it takes
    everywhere: bool  # whether all its readers get it rounded, or only the layers among them


def activations_of(graph: onnx.GraphProto, weights: Sequence[Weight], mode: str) -> dict[str, Activation]:
    """Each layer's input. With integers, also what passes between convolutions, which then stays in bytes."""
    layers = {layer.output[0] for weight in weights for layer in weight.layers}
    if mode not in ("int8", "int8-dynamic"):
        inputs = (node.input[0] for node in graph.node if layers.intersection(node.output[:1]))
        return {name: Activation(name, everywhere=False) for name in inputs} if mode == "float8" else {}
    outputs = {value.name for value in graph.output}
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    zeros = _zeros(graph)
    chosen: dict[str, Activation] = {}
    for node in (node for node in graph.node if node.output):
        result, is_layer = node.output[0], node.output[0] in layers
        if is_layer:
            chosen.setdefault(node.input[0], Activation(node.input[0], everywhere=False))
        keeps_range = node.op_type == "MaxPool" or (
            node.op_type == "Pad" and zeros.issuperset(node.input[2:3])
        )
        tensors = node.input[:1] if keeps_range else node.input
        reads_bytes = all(name in chosen and chosen[name].everywhere for name in tensors)
        if result in outputs:
            continue
        if keeps_range and reads_bytes:
            chosen[result] = chosen[node.input[0]]
        elif (node.op_type == "Conv" and is_layer) or (node.op_type in ("Add", "Concat") and reads_bytes):
            if [reader.op_type for reader in readers[result]] in (["Relu"], ["Clip"]):
                result = readers[result][0].output[0]
            if result not in outputs:
                chosen[result] = Activation(result, everywhere=True)
    return chosen


def _zeros(graph: onnx.GraphProto) -> set[str]:
    """The scalars that are 0, and the name of a skipped input."""
    constants = {x.output[0]: attribute(x, "value", None) for x in graph.node if x.op_type == "Constant"}
    constants |= {x.name: x for x in graph.initializer}
    return {
        "",
        *(name for name, x in constants.items() if x and not x.dims and numpy_helper.to_array(x) == 0),
    }
