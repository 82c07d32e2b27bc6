"""Writes the quantised model, in standard operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphkiln.ir import Array
from graphkiln.quantizer.activations import activations_of
from graphkiln.quantizer.calibration import Range
from graphkiln.quantizer.layers import Weight
from graphkiln.quantizer.protos import all_graphs, attribute, names_defined, replaced, subgraphs
from graphkiln.quantizer.weights import FLOAT8, LARGEST_FLOAT8, LEAST_SCALE, rounded

_FLOAT, _FLOAT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT8E4M3FN


def rewritten(
    model: onnx.ModelProto, weights: Sequence[Weight], mode: str, ranges: Mapping[str, Range]
) -> onnx.ModelProto:
    writer = _Writer(model.graph)
    for each in weights:
        writer.add_weight(each, mode)
    layers = {layer.output[0]: weight for weight in weights for layer in weight.layers}
    activations = {} if mode == "int8-dynamic" else activations_of(model.graph, weights, mode)
    for node in map(replaced, model.graph.node):
        weight = layers.get(node.output[0]) if node.output else None
        if weight and mode == "int8-dynamic" and _is_plain_product(node):
            writer.add_dynamic_product(node, weight)
            continue
        for position, name in enumerate(node.input):
            if (activation := activations.get(name)) and (
                activation.everywhere or (weight and position == 0)
            ):
                node.input[position] = writer.through_bytes(name, ranges.get(activation.range_from))
        for graph in subgraphs(node):
            writer.widen_inside(graph)
        writer.nodes.append(node)

    read = _names_read(onnx.GraphProto(node=writer.nodes, output=model.graph.output))
    widening = [node for name, node in writer.widenings.items() if name in read]
    read.update(name for node in widening for name in node.input)
    kept = (x for x in model.graph.initializer if x.name not in writer.widenings)
    constants = [*kept, *(x for x in writer.constants if x.name in read)]
    return replaced(
        model, graph=replaced(model.graph, node=[*widening, *writer.nodes], initializer=constants)
    )


def _is_plain_product(node: onnx.NodeProto) -> bool:
    settings = [attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)]
    return node.op_type != "Conv" and settings == [1, 1, 0]


def _names_read(main: onnx.GraphProto) -> set[str]:
    graphs = list(all_graphs(main))
    outputs = {value.name for graph in graphs for value in graph.output}
    return outputs.union(*(node.input for graph in graphs for node in graph.node))


class _Writer:
    def __init__(self, main: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.widenings: dict[str, onnx.NodeProto] = {}  # the node that now gives each float32 weight
        self._taken = _names_read(main).union(*map(names_defined, all_graphs(main)))
        self._stand_ins: dict[str, list[str]] = {}  # what has been made of a weight or an activation

    def add_weight(self, weight: Weight, mode: str) -> None:
        narrow = rounded(weight, mode)
        stored = self._constant(f"{weight.name}_narrow", narrow.stored)
        if narrow.scale is None:
            self.widenings[weight.name] = helper.make_node("Cast", [stored], [weight.name], to=_FLOAT)
            return
        parts = self._stand_ins[weight.name] = [stored, self._constant(f"{weight.name}_scale", narrow.scale)]
        if not narrow.block:  # ONNX Runtime's optimisers go wrong without a zero point
            parts.append(
                self._constant(f"{weight.name}_zero", np.zeros_like(narrow.scale, narrow.stored.dtype))
            )
        blocks: dict[str, Any] = {"block_size": narrow.block} if narrow.block else {}
        self.widenings[weight.name] = helper.make_node(
            "DequantizeLinear", parts, [weight.name], axis=narrow.axis, **blocks
        )

    def widen_inside(self, graph: onnx.GraphProto) -> None:
        """A branch or a body widens the weights that it reads, or it would be handed them as floats."""
        names: dict[str, str] = {}
        for node in graph.node:
            for position, name in enumerate(node.input):
                if name in self.widenings:
                    node.input[position] = names[name] = names.get(name) or self._fresh(name)
            for inner in subgraphs(node):
                self.widen_inside(inner)
        for name, own in names.items():
            graph.node.insert(0, replaced(self.widenings[name], output=[own]))

    def through_bytes(self, name: str, limits: Range | None) -> str:
        """With no `limits`, through float8, at a scale that each run finds."""
        if name not in self._stand_ins:
            scale = self._number(f"{name}_scale", limits.scale) if limits else self._float8_scale(name)
            zero_point = limits.zero_point if limits else np.zeros((), FLOAT8.numpy)
            zero = self._constant(f"{name}_zero", zero_point)
            hint = f"{name}_{zero_point.dtype}"
            if zero_point.dtype == FLOAT8.numpy:
                # Given a zero point of float8, ONNX Runtime drops a Relu before it, and fails on a Clip.
                stored = self._node("QuantizeLinear", [name, scale], hint, output_dtype=_FLOAT8)
            else:
                stored = self._node("QuantizeLinear", [name, scale, zero], hint)
            self._stand_ins[name] = [self._node("DequantizeLinear", [stored, scale, zero], f"{name}_rounded")]
        return self._stand_ins[name][0]

    def _float8_scale(self, name: str) -> str:
        sizes = self._node("Abs", [name], f"{name}_sizes")
        largest = self._node("ReduceMax", [sizes], f"{name}_largest", keepdims=0)
        step = self._node("Div", [largest, self._number(f"{name}_limit", LARGEST_FLOAT8)], f"{name}_step")
        return self._node("Max", [step, self._number(f"{name}_least", LEAST_SCALE)], f"{name}_scale")

    def add_dynamic_product(self, layer: onnx.NodeProto, weight: Weight) -> None:
        x, result, biases = layer.input[0], layer.output[0], [name for name in layer.input[2:] if name]
        if x not in self._stand_ins:
            self._stand_ins[x] = [self._fresh(f"{x}_{part}") for part in ("uint8", "scale", "zero")]
            self.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], self._stand_ins[x]))
        (a, a_scale, a_zero), (b, b_scale, _) = self._stand_ins[x], self._stand_ins[weight.name]
        if weight.axis == 0:
            b = self._node("Transpose", [b], f"{b}_transposed")
        sums = self._node("MatMulInteger", [a, b, a_zero], f"{result}_int32", name=layer.name)
        factor = self._node("Mul", [a_scale, b_scale], f"{result}_scale")
        y = self._node("Mul", [self._node("Cast", [sums], f"{result}_sums", to=_FLOAT), factor], result)
        if biases:
            self._node("Add", [y, *biases], result)
        self.nodes[-1].output[0] = result

    def _node(self, operator: str, inputs: Sequence[str], hint: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [self._fresh(hint)], **attributes))
        return str(self.nodes[-1].output[0])

    def _constant(self, hint: str, array: Array) -> str:
        self.constants.append(numpy_helper.from_array(array, self._fresh(hint)))
        return str(self.constants[-1].name)

    def _number(self, hint: str, value: float) -> str:
        return self._constant(hint, np.array(value, np.float32))

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
