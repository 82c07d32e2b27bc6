"""Finds its way around an ONNX graph, and cuts smaller models out of it."""

from __future__ import annotations

import graphlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import onnx
from onnx import helper, numpy_helper


def reads_of(node: onnx.NodeProto) -> list[str]:
    """With the names that its subgraphs read, of which some are their own."""
    names = list(node.input)
    for body in (attribute.g for attribute in node.attribute):
        names += [name for inner in body.node for name in reads_of(inner)] + [x.name for x in body.output]
    return [name for name in dict.fromkeys(names) if name]


def label_of(node: onnx.NodeProto) -> str:
    """As errors, profiles and the IR name it."""
    return f"{node.op_type} {node.name or next(filter(None, node.output), '')!r}"


class Surgeon:
    """Knows the nodes of a valid model by their places in a topological order."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, graph = model, model.graph
        self._list(graph.node)
        awaited = {index: self.sources(reads_of(node)) for index, node in enumerate(self.nodes)}
        if any(source > index for index, sources in awaited.items() for source in sources):
            self._list(self.nodes[index] for index in graphlib.TopologicalSorter(awaited).static_order())
        self._inputs = {value.name: value for value in graph.input}
        self.outputs = {value.name for value in graph.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self.variable: set[int] = set()  # the nodes that depend on an input
        required = self._inputs.keys() - self._constants.keys()
        for index, node in enumerate(self.nodes):
            if required.intersection(reads_of(node)) or self.parents(index) & self.variable:
                self.variable.add(index)

    def sources(self, names: Iterable[str]) -> set[int]:
        return {self.producers[name] for name in names if name in self.producers}

    def parents(self, index: int) -> set[int]:
        return self.sources(reads_of(self.nodes[index]))

    def ancestors(self, names: Iterable[str], among: set[int] | None = None) -> set[int]:
        """The nodes that these values need, their producers included, going only through those `among`."""
        found = self.sources(names)
        pending = list(found)
        while pending:
            new = self.parents(pending.pop()) - found
            new = new if among is None else new & among
            found |= new
            pending += new
        return found

    def severed(self, kept: Collection[int]) -> list[str]:
        """The values that these nodes read and other nodes make: where a cut around them goes through."""
        names = dict.fromkeys(name for index in sorted(kept) for name in reads_of(self.nodes[index]))
        return [name for name in names if name in self.producers and self.producers[name] not in kept]

    def cut(
        self, kept: Collection[int], outputs: Iterable[str], values: Mapping[str, Any]
    ) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """A model of these nodes, and its inputs. `values` has any `severed` ones."""
        outputs, nodes = list(outputs), [self.nodes[index] for index in sorted(kept)]
        read = dict.fromkeys([*(name for node in nodes for name in reads_of(node)), *outputs])
        inputs = [self._inputs[name] for name in read if name in self._inputs and name in values]
        constants = [self._constants[x] for x in read if x in self._constants and x not in values]
        for name in self.severed(kept):
            if self.producers[name] in self.variable:
                inputs.append(declaration(name, values[name]))
            else:
                constants.append(numpy_helper.from_array(values[name], name))
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        sparse = [x for x in self._model.graph.sparse_initializer if x.values.name in read]
        model = helper.make_model(
            helper.make_graph(nodes, "reduced", inputs, results, constants, sparse_initializer=sparse),
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
            ir_version=max(self._model.ir_version, 4),  # before it, each initializer had to be an input
        )
        return model, {value.name: values[value.name] for value in inputs if value.name in values}

    def _list(self, nodes: Iterable[onnx.NodeProto]) -> None:
        self.nodes = list(nodes)
        self.producers = {
            name: index for index, node in enumerate(self.nodes) for name in node.output if name
        }


def declaration(name: str, array: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
