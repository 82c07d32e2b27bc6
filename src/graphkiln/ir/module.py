"""What a frontend hands to a target."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir.graph import Graph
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
        return {name: spec_of(v.type) for name, v in zip(self.output_names, self.graph.outputs, strict=True)}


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
