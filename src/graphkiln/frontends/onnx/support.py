"""Decides how each node is imported, and refuses a model that has nodes with no such way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import CUSTOM, Importer, find_importer
from graphkiln.frontends.onnx.syntax import MAX_NESTING, Body, Call, FunctionKey, Reference

if TYPE_CHECKING:
    from onnx import defs

# The importers were written against these. A later opset is fine for operators that it did not change.
KNOWN_OPSETS = {"": 29, "ai.onnx.ml": 5}
MAX_EXPANDED_NODES = 1_000_000

_GRAPH_ATTRIBUTES = ("body", "then_branch", "else_branch", "score_mod", "prob_mod")


def schema_of(call: Call) -> defs.OpSchema | None:
    from onnx import defs

    try:
        return defs.get_schema(call.operator, min(call.opset, 2**31 - 1), call.domain)
    except (defs.SchemaError, TypeError):
        return None


def resolve(call: Call, functions: Mapping[FunctionKey, Body]) -> Importer | Body | defs.OpSchema | None:
    """An importer, a function of the model's, or a schema that defines the operator by a function."""
    if custom := CUSTOM.get((call.domain, call.operator)):
        return custom
    if call.key in functions:
        return functions[call.key]
    if not _has_changed(call) and (importer := find_importer(call.domain, call.operator, call.opset)):
        return importer
    schema: Any = schema_of(call)
    return schema if schema and (schema.has_function or schema.has_context_dependent_function) else None


def _has_changed(call: Call) -> bool:
    """Whether the node is of a version of its operator that is later than the importers know."""
    known = KNOWN_OPSETS.get(call.domain, call.opset)
    return call.opset > known and (schema := schema_of(call)) is not None and schema.since_version > known


class Survey:
    """Looks over a model without expanding its functions, and refuses one that could not be imported."""

    def __init__(self, main: Body, functions: Mapping[FunctionKey, Body]) -> None:
        self.uses_custom = False
        self._functions = functions
        self._unsupported: dict[str, str] = {}  # each operator, with a node that uses it
        self._sizes: dict[Body, int] = {}
        size = self._expanded_size(main, 0)
        if self._unsupported:
            listed = ", ".join(self._unsupported.values())
            raise ModelError(f"unsupported operators: {listed}. `graphkiln.register_operator` can add one")
        if size > MAX_EXPANDED_NODES:
            raise ModelError(
                f"with functions expanded, the model is over the limit of {MAX_EXPANDED_NODES} nodes"
            )

    def _expanded_size(self, body: Body, depth: int) -> int:
        """The most nodes that there can be once every function call is replaced by the function."""
        if depth > MAX_NESTING:
            raise ModelError(f"functions call themselves, or are nested more than {MAX_NESTING} deep")
        if body not in self._sizes:
            self._sizes[body] = sum(self._size_of_call(call, depth + 1) for call in body.calls)
        return self._sizes[body]

    def _size_of_call(self, call: Call, depth: int) -> int:
        way = resolve(call, self._functions)
        self.uses_custom |= (call.domain, call.operator) in CUSTOM
        if way is None:
            name = f"{call.domain}.{call.operator}".lstrip(".")
            node = call.label.removeprefix(call.operator)
            self._unsupported.setdefault(name, f"{name} (opset {call.opset}, node{node})")
        attributes = way.defaults | call.attributes if isinstance(way, Body) else call.attributes
        graphs = sum(self._expanded_size(x, depth) for x in attributes.values() if isinstance(x, Body))
        if isinstance(way, Body):  # any of the function's nodes may run the graphs that it is given
            return 1 + self._expanded_size(way, depth) * max(graphs, 1)
        return 1 + graphs + sum(isinstance(attributes.get(name), Reference) for name in _GRAPH_ATTRIBUTES)
