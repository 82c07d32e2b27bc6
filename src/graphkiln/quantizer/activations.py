"""Chooses the activations that become 8 bits wide."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import onnx

from graphkiln.quantizer.layers import Weight


class Activation(NamedTuple):
    range_from: str  # the tensor whose range it takes
    everywhere: bool  # whether all its readers get it rounded, or only the layers among them


def activations_of(graph: onnx.GraphProto, weights: Sequence[Weight]) -> dict[str, Activation]:
    """Each layer's input, and what passes between convolutions, so that it never needs storing as floats."""
    layers = {layer.output[0] for weight in weights for layer in weight.layers}
    outputs = {value.name for value in graph.output}
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    chosen: dict[str, Activation] = {}
    for node in (node for node in graph.node if node.output):
        result, is_layer = node.output[0], node.output[0] in layers
        if is_layer:
            chosen.setdefault(node.input[0], Activation(node.input[0], everywhere=False))
        reads_bytes = all(name in chosen and chosen[name].everywhere for name in node.input)
        if result in outputs:
            continue
        if node.op_type == "MaxPool" and reads_bytes:
            chosen[result] = chosen[node.input[0]]
        elif (node.op_type == "Conv" and is_layer) or (node.op_type in ("Add", "Concat") and reads_bytes):
            if [reader.op_type for reader in readers[result]] in (["Relu"], ["Clip"]):
                result = readers[result][0].output[0]
            if result not in outputs:
                chosen[result] = Activation(result, everywhere=True)
    return chosen
