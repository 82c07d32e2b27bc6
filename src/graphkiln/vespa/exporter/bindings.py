"""Decides what each input of an exported model reads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.vespa.language.parser import parse_text
from graphkiln.frontends.vespa.language.printer import feature_name, format_expression
from graphkiln.frontends.vespa.language.syntax import Call, Operation, bare_name, descendants, ungrouped
from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.outputs import Outputs
from graphkiln.frontends.vespa.profiles.profile import Feature, Profile
from graphkiln.ir import Module, Value
from graphkiln.ops.shape_rules import concrete
from graphkiln.vespa._loading import OnnxReader
from graphkiln.vespa.exporter.deployment import NOT_FOR_FUNCTIONS, NOT_FOR_INPUTS
from graphkiln.vespa.exporter.identifiers import Identifiers
from graphkiln.vespa.exporter.terms import cell_of
from graphkiln.vespa.exporter.translate import BoundInput, axis_names, require_numbers

Binding: TypeAlias = str | Sequence[str]


@dataclass
class Bindings:
    sources: dict[str, BoundInput] = field(default_factory=dict)  # by the model's input
    features: dict[str, Type] = field(default_factory=dict)  # all that the sources read
    words: set[str] = field(default_factory=lambda: set(NOT_FOR_FUNCTIONS))  # that no function may be named
    modules: dict[str, Module] = field(default_factory=dict)  # that compute the sources from the features


def bind_inputs(inputs: Sequence[Value], bind: Mapping[str, Binding], known: Profile) -> Bindings:
    """`known` has the features whose types are already set, and gets those that are set here."""
    names = [value.name for value in inputs]
    if unknown := [name for name in bind if name not in names]:
        listed = ", ".join(map(repr, names))
        raise InputError(f"`bind` names {unknown[0]!r}, but the model's inputs are {listed}")
    bindings, identifiers = Bindings(), Identifiers()
    for value in sorted(inputs, key=lambda value: value.name not in bind):
        if value.tensor.size == 0:
            continue
        try:
            require_numbers(value.dtype)
            identifiers.reserve(name.removeprefix("query(").removesuffix(")") for name in bindings.features)
            if value.name in bind:
                binding = bind[value.name]
            else:
                binding = f"query({identifiers.new(value.name, unless=NOT_FOR_INPUTS)})"
            _bind(bindings, value, binding, known)
        except ModelError as error:
            raise ModelError(f"input {value.name!r}: {error}") from None
    bindings.sources = {name: bindings.sources[name] for name in names if name in bindings.sources}
    return bindings


def _bind(bindings: Bindings, value: Value, binding: Binding, known: Profile) -> None:
    shape = concrete(value.shape)
    natural = Type.of(cell_of(value.dtype), zip(axis_names(value.rank), shape, strict=True))
    node = ungrouped(parse_text(_expression(binding, natural)))
    is_feature = isinstance(node, Call) and node.name in ("attribute", "query") and not node.output
    text = feature_name(node) if is_feature else format_expression(node)
    if is_feature and text not in known.features:
        known.features[text] = Feature(text, str(natural))
    lowered = Outputs(known, {value.name: f"({text})"}, (), OnnxReader()).lower()
    (type,) = lowered.output_types.values()
    sizes, needed = ([size for size in each if size > 1] for each in (type.shape, shape))
    if mapped := [name for name, each in lowered.needed.items() if each.mapped]:
        raise ModelError(f"an export reads only dense features, and {mapped[0]} has a mapped dimension")
    if type.mapped or sizes not in (needed, [math.prod(shape)]):
        raise ModelError(
            f"it has shape {list(shape)}, but {text} is {type}; `inputs` gives features their types"
        )
    text = f"({text})" if isinstance(node, Operation) else text
    bindings.sources[value.name] = BoundInput(text, type, is_feature)
    bindings.modules[value.name] = lowered.module
    bindings.features |= lowered.needed
    if not is_feature:
        bindings.words.update(filter(None, map(bare_name, descendants(node))))


def _expression(binding: Binding, type: Type) -> str:
    """A list, or text in square brackets, gives the cells of a literal tensor."""
    if not isinstance(binding, Sequence) or not all(isinstance(cell, str) for cell in binding):
        raise ModelError(f"bind it to an expression or to a list of them, not to {binding!r}")
    text = binding.strip() if isinstance(binding, str) else f"[{', '.join(binding)}]"
    if not text.startswith("["):
        return text
    return f"{type}:{text}" if type.dimensions else text.removeprefix("[").removesuffix("]")
