"""What a frontend hands to a target."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir.graph import Graph, Value
from graphkiln.ir.types import MapType, OptionalType, TensorType, Type, UnrankedType
from graphkiln.signature import Spec


@dataclass(frozen=True)
class Module:
    """A graph with its outputs named. Its inputs carry their own names.

    Each dimension of an input is a constant or a bare symbol.
    """

    graph: Graph
    output_names: tuple[str, ...]

    @property
    def inputs(self) -> dict[str, Spec]:
        return {value.name: spec_of(value.type) for value in self.graph.inputs}

    @property
    def outputs(self) -> dict[str, Spec]:
        named = zip(self.output_names, self.graph.outputs, strict=True)
        return {name: _output_spec(value) for name, value in named}


def _output_spec(value: Value) -> Spec:
    """An output is not `required` if a branch gives an empty constant in its place."""
    node, spec = value.producer, spec_of(value.type)
    if len(branches := node.subgraphs.values()) > 1:
        constants = (branch.outputs[node.outputs.index(value)].data for branch in branches)
        if any(array is not None and array.size == 0 for array in constants):
            return spec._replace(required=False)
    return spec


def spec_of(type: Type) -> Spec:
    if isinstance(type, TensorType):
        return Spec(type.dtype.numpy_name, tuple(d if isinstance(d, int) else str(d) for d in type.shape))
    if isinstance(type, UnrankedType):
        return Spec(type.dtype.numpy_name, None)
    if isinstance(type, OptionalType):
        element = spec_of(type.element)
        return element._replace(kind=f"optional {element.kind}", required=False)
    if isinstance(type, MapType):
        return Spec(type.value.numpy_name, (), "map")
    if isinstance(type.element, MapType):
        return Spec(type.element.value.numpy_name, (), "sequence of map")
    return Spec(type.element.numpy_name, None, "sequence")
