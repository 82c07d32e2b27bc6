"""Gives each feature of a profile its value: a constant, a default, or an input of the graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa import values
from graphkiln.frontends.vespa.language.spans import Span
from graphkiln.frontends.vespa.language.syntax import string_value
from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.mapped import values as mapped_values
from graphkiln.frontends.vespa.mapped.ports import array_types, mapped_input
from graphkiln.frontends.vespa.mapped.rows import Rows
from graphkiln.frontends.vespa.named import DOCUMENTS, Named, Sizes, from_sorted, scalar
from graphkiln.frontends.vespa.profiles.profile import Feature, Profile, file_named
from graphkiln.frontends.vespa.profiles.rank_features import collection_behind, tensor_feature_type
from graphkiln.ir import Symbol, TensorType
from graphkiln.ir.module import spec_of
from graphkiln.ops import Builder
from graphkiln.signature import Spec

T = TypeVar("T")


class Features:
    """Features are named by their text without spaces. Those in `batch` have an axis of documents."""

    def __init__(
        self,
        g: Builder,
        profile: Profile,
        batch: Collection[str],
        given: Collection[str],
        is_logged: bool = False,
    ) -> None:
        """The features in `given` are inputs, even with defaults. `is_logged` is as in `Outputs`."""
        self.g, self.profile, self.given = g, profile, {*given, *batch}
        self._batch, self._is_logged = batch, is_logged
        self.documents: Sizes = {DOCUMENTS: Symbol("documents")} if batch else {}
        self.tensors: dict[str, Named] = {}
        self.inputs: dict[str, Type] = {}
        self.collections: dict[str, str] = {}  # the array or weighted set that an input is made from
        self.hashed: dict[int, str] = {}  # the labels in literals and constants, by id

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

    def fixed_rows(self, addresses: Sequence[mapped_values.Address], type: Type) -> Rows:
        return self._rows(mapped_values.with_addresses(addresses, np.zeros(len(addresses)), type), type)

    def _rows(self, blocks: mapped_values.Blocks, type: Type) -> Rows:
        self.hashed.update(blocks.hashed)
        labels = dict(zip(type.mapped, map(self.g.constant, blocks.ids), strict=True))
        return Rows.shared(self.g, labels, len(blocks.cells))

    def _declaration(self, name: str) -> Feature:
        if name in self.profile.features:
            return self.profile.features[name]
        if type := tensor_feature_type(name, self.profile):
            if source := collection_behind(name):
                self.collections[name] = source
            return Feature(name, str(type))
        if (self.profile.root is None and name not in self.given) or name.startswith("constant("):
            raise ModelError(f"unknown feature {name}")
        return Feature(name)  # one of Vespa's own, such as bm25(title)

    def _first_read(self, name: str, feature: Feature) -> Named:
        g = self.g
        try:
            type = _type_of(feature)
            if feature.value and (name not in self.given or _is_constant(name, feature)):
                if feature.is_string:
                    return scalar(g, string_value(feature.value.text.strip("\"'")))
                return self._constant(feature.value, type)
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from None
        source = self.collections.get(name, name)
        is_batched = name in self._batch or source in self._batch
        outer = self.documents if is_batched or (self._is_logged and not source.startswith("query(")) else {}
        self.inputs[feature.name] = type
        if type.mapped:
            return mapped_input(g, feature.name, type, outer)
        value = g.input(TensorType(type.dtype, (*outer.values(), *type.shape)), feature.name)
        return from_sorted(g, value, type, outer)

    def _constant(self, text: Span, type: Type) -> Named:
        g = self.g
        if not type.mapped:
            return from_sorted(
                g, g.constant(self._value(text, type, values.from_json, values.from_literal)), type
            )
        blocks = self._value(text, type, mapped_values.from_json, mapped_values.from_literal)
        return from_sorted(g, g.constant(blocks.cells), type, {self._rows(blocks, type): len(blocks.cells)})

    def _value(
        self,
        text: Span,
        type: Type,
        from_json: Callable[[Any, Type], T],
        from_literal: Callable[[str, Type], T],
    ) -> T:
        if (name := file_named(text)) is not None:
            document = values.read_json(self.profile.path(name), type)
            try:
                return from_json(document, type)
            except ModelError as error:
                raise ModelError(f"{name}: {error}") from None
        if text.text.startswith("uri:"):
            raise ModelError("its value is at a URI; save it in the application and name it with 'file:'")
        return from_literal(text.text, type)


def optional_specs(name: str, type: Type) -> dict[str, Spec]:
    arrays = array_types(name, type, {}) if type.mapped else {name: TensorType(type.dtype, type.shape)}
    return {key: spec_of(each)._replace(required=False) for key, each in arrays.items()}


def _type_of(feature: Feature) -> Type:
    return Type.parse(feature.type or "double")


def _is_constant(name: str, feature: Feature) -> bool:
    return name.startswith("constant(") and feature.value is not None
