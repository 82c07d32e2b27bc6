"""Gives each feature of a profile its value: a constant, a default, or an input of the graph."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa import values
from graphkiln.frontends.vespa.language.spans import Span
from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.named import DOCUMENTS, Named, Sizes, from_sorted
from graphkiln.frontends.vespa.profiles.profile import Feature, Profile, file_named
from graphkiln.ir import Array, Symbol, TensorType
from graphkiln.ops import Builder
from graphkiln.signature import Spec

_SPARSE_FEATURES = {
    "closest", "elementwise", "filter_subspaces", "top",
    "tensorFromLabels", "tensorFromStructs", "tensorFromWeightedSet",
}  # fmt: skip


class Features:
    """Features are named by their text without spaces. Those in `batch` have an axis of documents."""

    def __init__(self, g: Builder, profile: Profile, batch: Collection[str], given: Collection[str]) -> None:
        """The features in `given` are inputs, even where they have defaults."""
        self.g, self.profile, self.batch, self.given = g, profile, batch, {*given, *batch}
        self.documents: Sizes = {DOCUMENTS: Symbol("documents")} if batch else {}
        self.tensors: dict[str, Named] = {}
        self.inputs: dict[str, Type] = {}

    def read(self, name: str) -> Named:
        if name not in self.tensors:
            self.tensors[name] = self._first_read(name, self._declaration(name))
        return self.tensors[name]

    def optional(self) -> dict[str, Type]:
        """The declared inputs that the graph does without, since they have defaults or are not needed."""
        types = {}
        for name, feature in self.profile.features.items():
            if feature.name not in self.inputs and not _is_constant(name, feature):
                with suppress(ModelError):
                    types[feature.name] = _type_of(feature)
        return types

    def _declaration(self, name: str) -> Feature:
        if name in self.profile.features:
            return self.profile.features[name]
        if name.partition("(")[0] in _SPARSE_FEATURES and "(" in name:
            raise ModelError(f"{name} is a sparse or mixed tensor; only dense tensors are supported")
        if self.profile.root is None or name.startswith("constant("):
            raise ModelError(f"unknown feature {name}")
        return Feature(name)  # one of Vespa's own, such as bm25(title)

    def _first_read(self, name: str, feature: Feature) -> Named:
        g = self.g
        try:
            type = _type_of(feature)
            if feature.value and (name not in self.given or _is_constant(name, feature)):
                return from_sorted(g, g.constant(self._value(feature.value, type)), type)
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from None
        outer = self.documents if name in self.batch else {}
        self.inputs[feature.name] = type
        value = g.input(TensorType(type.dtype, (*outer.values(), *type.shape)), feature.name)
        return from_sorted(g, value, type, outer)

    def _value(self, text: Span, type: Type) -> Array:
        if (name := file_named(text)) is not None:
            document = values.read_json(self.profile.path(name), type)
            try:
                return values.from_json(document, type)
            except ModelError as error:
                raise ModelError(f"{name}: {error}") from None
        if text.text.startswith("uri:"):
            raise ModelError("its value is at a URI; save it in the application and name it with 'file:'")
        return values.from_literal(text.text, type)


def optional_spec(type: Type) -> Spec:
    return Spec(type.dtype.numpy_name, type.shape, required=False)


def _type_of(feature: Feature) -> Type:
    return Type.parse(feature.type or "double")


def _is_constant(name: str, feature: Feature) -> bool:
    return name.startswith("constant(") and feature.value is not None
