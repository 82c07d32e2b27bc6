"""A model as plain Python objects, with its tensors read and its nodes in an order that they can run in."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.declarations import Declared, read_type
from graphkiln.frontends.onnx.messages import AttributeProto
from graphkiln.frontends.onnx.tensors import TensorReader
from graphkiln.ir import Array

if TYPE_CHECKING:
    import onnx

MAX_NESTING = 48  # of subgraphs and function calls together

FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name, overload


@dataclass(frozen=True)
class Reference:
    """Stands for an attribute of the call to the enclosing function."""

    name: str


@dataclass(eq=False, slots=True)
class Call:
    """A node."""

    key: FunctionKey
    opset: int
    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    wanted: tuple[bool, ...] = ()  # for each output, whether anything reads it

    @property
    def domain(self) -> str:
        return self.key[0]

    @property
    def operator(self) -> str:
        return self.key[1]

    def reads(self) -> Iterator[str]:
        """Its inputs, and the outer names that its subgraphs read."""
        yield from filter(None, self.inputs)
        for value in self.attributes.values():
            if isinstance(value, Body):
                yield from value.free


@dataclass(eq=False)
class Body:
    """A graph, a subgraph or a function. It holds only the nodes that its outputs need."""

    inputs: list[str]
    outputs: list[str]
    calls: list[Call]
    free: dict[str, str]  # each name that it reads from outside, with what reads it
    constants: dict[str, Array] = field(default_factory=dict)
    declared: dict[str, Declared | None] = field(default_factory=dict)  # of its inputs and outputs
    defaults: dict[str, Any] = field(default_factory=dict)  # of a function's attributes

    def require_closed(self) -> Body:
        for name, reader in self.free.items():
            raise ModelError(f"{reader} needs {name!r}, which no input, initializer or node provides")
        return self


class Parser:
    def __init__(self, tensors: TensorReader, opsets: Mapping[str, int]) -> None:
        self._tensors, self._opsets = tensors, opsets

    def graph(self, graph: onnx.GraphProto, depth: int = 0) -> Body:
        if depth > MAX_NESTING:
            raise ModelError(f"subgraphs are nested more than {MAX_NESTING} deep")
        dense = {_text(x.name): x for x in graph.initializer}
        sparse = {_text(x.values.name): x for x in graph.sparse_initializer}
        inputs, outputs = [_text(x.name) for x in graph.input], [_text(x.name) for x in graph.output]
        nodes = _without_repeated_constants(graph.node, inputs, dense, self._tensors)
        calls = [self._call(node, depth) for node in nodes]
        calls, free = _arrange(calls, {*inputs, *dense, *sparse}, outputs)
        used = {*inputs, *outputs, *(name for call in calls for name in call.reads())}
        constants = {name: self._tensors.dense(x) for name, x in dense.items() if name in used}
        constants |= {name: self._tensors.sparse(x) for name, x in sparse.items() if name in used}
        declared = {_text(x.name): read_type(x.type, x.name) for x in (*graph.output, *graph.input)}
        return Body(inputs, outputs, calls, free, constants, declared)

    def function(self, function: onnx.FunctionProto) -> Body:
        inner = Parser(self._tensors, {**self._opsets, **opsets_of(function.opset_import)})
        inputs, outputs = list(map(_text, function.input)), list(map(_text, function.output))
        calls, free = _arrange([inner._call(node, 0) for node in function.node], set(inputs), outputs)
        defaults = inner.attributes(function.attribute_proto)
        return Body(inputs, outputs, calls, free, defaults=defaults).require_closed()

    def attributes(self, attributes: Iterable[AttributeProto], depth: int = 0) -> dict[str, Any]:
        return {_text(attribute.name): self._attribute(attribute, depth) for attribute in attributes}

    def _call(self, node: onnx.NodeProto, depth: int) -> Call:
        domain, operator, _ = key = function_key(node.domain, node.op_type, node.overload)
        inputs, outputs = tuple(map(_text, node.input)), tuple(map(_text, node.output))
        label = f"{operator} {_text(node.name) or next(filter(None, outputs), '')!r}"
        try:
            attributes = self.attributes(node.attribute, depth)
        except ModelError as error:
            raise ModelError(f"{label}: {error}") from None
        if not domain and not self._opsets:
            raise ModelError(f"{label}: the model names no ONNX opset, so it may be cut short")
        opset = self._opsets[domain] if domain in self._opsets else _likely_opset(key, attributes.keys())
        return Call(key, opset, label, inputs, outputs, attributes)

    def _attribute(self, attribute: AttributeProto, depth: int) -> Any:
        if attribute.ref_attr_name:
            return Reference(_text(attribute.ref_attr_name))
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.INTS:
                return list(attribute.ints)
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.FLOATS:
                return list(attribute.floats)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.TENSOR:
                return self._tensors.dense(attribute.t)
            case AttributeProto.TENSORS:
                return [self._tensors.dense(tensor) for tensor in attribute.tensors]
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, depth + 1)
            case AttributeProto.TYPE_PROTO:
                return read_type(attribute.tp, attribute.name)
        raise ModelError(f"attribute {attribute.name!r} has no type that an operator takes")


def function_key(domain: str, name: str, overload: str = "") -> FunctionKey:
    return "" if domain == "ai.onnx" else _text(domain), _text(name), _text(overload)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {function_key(entry.domain, "")[0]: entry.version for entry in imports}


def _likely_opset(key: FunctionKey, attributes: Set[str]) -> int:
    """For a domain that is not imported: that of the operator's latest form with these attributes."""
    from onnx import defs

    domain, operator, _ = key
    opset = 2**31 - 1
    while defs.has(operator, opset, domain):
        schema = defs.get_schema(operator, opset, domain)
        if attributes <= schema.attributes.keys():
            return schema.since_version
        opset = schema.since_version - 1
    return 1


def _without_repeated_constants(
    nodes: Iterable[onnx.NodeProto],
    inputs: Sequence[str],
    initializers: dict[str, onnx.TensorProto],
    tensors: TensorReader,
) -> Iterator[onnx.NodeProto]:
    """Tools that join graphs write a Constant again, or beside an initializer or an input of its name.

    One that is also an input becomes that input's initializer. Values that differ are left to clash.
    """
    earlier: dict[str, Any] = dict(initializers)
    input_names = set(inputs)
    for node in nodes:
        if node.op_type == "Constant" and len(node.output) == len(node.attribute) == 1:
            name, attribute = _text(node.output[0]), node.attribute[0]
            is_tensor = attribute.type == AttributeProto.TENSOR and not attribute.ref_attr_name
            value = attribute.t if is_tensor else attribute
            if name not in earlier:
                earlier[name] = value
                if is_tensor and name in input_names:
                    initializers[name] = value
                    continue
            elif _contents(earlier[name], tensors) == _contents(value, tensors):
                continue
        yield node


def _contents(value: onnx.TensorProto | AttributeProto, tensors: TensorReader) -> dict[str, Any]:
    fields = {part.name: held for part, held in value.ListFields() if part.name not in ("name", "doc_string")}
    return fields | {"raw_data": tensors.redeemed(fields.get("raw_data", b""))}


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _arrange(calls: list[Call], given: Set[str], outputs: Sequence[str]) -> tuple[list[Call], dict[str, str]]:
    """The nodes that `outputs` need, in running order, and the names that must come from outside."""
    producers: dict[str, int] = {}
    for position, call in enumerate(calls):
        for name in filter(None, call.outputs):
            if name in producers or name in given:
                raise ModelError(f"{call.label} writes {name!r}, which already has a value")
            producers[name] = position
    needed = dict.fromkeys(outputs, "the list of outputs")
    kept = []
    for call in reversed(_in_order(calls, producers)):
        call.wanted = tuple(name != "" and name in needed for name in call.outputs)
        if any(call.wanted):
            kept.append(call)
            needed.update(dict.fromkeys(call.reads(), call.label))
    free = {name: reader for name, reader in needed.items() if name not in producers and name not in given}
    return kept[::-1], free


def _in_order(calls: list[Call], producers: Mapping[str, int]) -> list[Call]:
    """A topological order that keeps to the file's own wherever it can."""
    awaited = [{producers[name] for name in call.reads() if name in producers} for call in calls]
    readers = defaultdict(list)
    for position, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(position)
    ready = [position for position, sources in enumerate(awaited) if not sources]
    ordered = []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(calls[position])
        for reader in readers[position]:
            awaited[reader].remove(position)
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(calls):
        cycle = ", ".join(calls[position].label for position in _cycle(awaited)[:8])
        raise ModelError(f"nodes depend on each other in a cycle: {cycle}")
    return ordered


def _cycle(awaited: Sequence[Set[int]]) -> list[int]:
    """Follows what each stuck node waits for, until one comes up again."""
    position = next(position for position, sources in enumerate(awaited) if sources)
    path: dict[int, int] = {}
    while position not in path:
        path[position] = len(path)
        position = min(awaited[position])
    return list(path)[path[position] :]
