"""Decides how each node is imported, and refuses a model that has nodes with no such way."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx import defs

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import CUSTOM, Importer, find_importer
from graphkiln.frontends.onnx.syntax import MAX_NESTING, Body, Call, FunctionKey

# The importers were written against these. A later opset is fine for operators that it did not change.
KNOWN_OPSETS = {"": 29, "ai.onnx.ml": 5}
MAX_EXPANDED_NODES = 1_000_000


def schema_of(call: Call) -> defs.OpSchema | None:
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
    known = KNOWN_OPSETS.get(call.domain, call.opset)
    changed = call.opset > known and (latest := schema_of(call)) and latest.since_version > known
    if not changed and (importer := find_importer(call.domain, call.operator, call.opset)):
        return importer
    schema = schema_of(call)
    is_function = schema and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
    return schema if is_function else None


@dataclass
class Survey:
    functions: Mapping[FunctionKey, Body]
    uses_custom: bool = False
    unsupported: dict[str, str] = field(default_factory=dict)  # each operator, with a node that uses it
    _sizes: dict[Body, int] = field(default_factory=dict)

    def expanded_size(self, body: Body, depth: int = 0) -> int:
        """The number of nodes once every function call is replaced by the function."""
        if depth > MAX_NESTING:
            raise ModelError(f"functions call themselves, or are nested more than {MAX_NESTING} deep")
        if body not in self._sizes:
            self._sizes[body] = sum(self._size_of_call(call, depth) for call in body.calls)
        return self._sizes[body]

    def _size_of_call(self, call: Call, depth: int) -> int:
        way = resolve(call, self.functions)
        self.uses_custom |= (call.domain, call.operator) in CUSTOM
        if way is None:
            name = f"{call.domain}.{call.operator}".lstrip(".")
            node = call.label.removeprefix(call.operator)
            self.unsupported.setdefault(name, f"{name} (opset {call.opset}, node{node})")
        bodies = [*call.bodies, way] if isinstance(way, Body) else call.bodies
        return 1 + sum(self.expanded_size(body, depth + 1) for body in bodies)


def survey(main: Body, functions: Mapping[FunctionKey, Body]) -> Survey:
    result = Survey(functions)
    size = result.expanded_size(main)
    if result.unsupported:
        raise ModelError(
            f"unsupported operators: {', '.join(result.unsupported.values())}. "
            "`graphkiln.register_operator` can add one"
        )
    if size > MAX_EXPANDED_NODES:
        raise ModelError(
            f"with its functions expanded, the model is over the limit of {MAX_EXPANDED_NODES} nodes"
        )
    return result
