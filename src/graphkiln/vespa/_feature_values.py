"""Features' values as people type them and as Vespa logs them, made into what a program takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.frontends.vespa import values
from graphkiln.frontends.vespa.language.syntax import string_value
from graphkiln.frontends.vespa.language.types import SCALAR, Type
from graphkiln.frontends.vespa.mapped.values import from_collection
from graphkiln.frontends.vespa.profiles.profile import Profile
from graphkiln.ir import Array
from graphkiln.vespa._tensor import Tensor, blocks_of


def stated_type(value: Any) -> str | None:
    """The type that a value says it has."""
    if isinstance(value, Tensor):
        return value.type
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        return value["type"]
    return value.partition(":")[0] if isinstance(value, str) and values.is_typed_literal(value) else None


def typed_value(value: Any, type: Type) -> Array | Tensor:
    """As a person gives it: a word where a scalar is wanted is a string, though it has no quotes."""
    is_word = type == SCALAR and isinstance(value, str) and value[:1].isalpha()
    return feature_value(f'"{value}"' if is_word else value, type)


def feature_value(value: Any, type: Type) -> Array | Tensor:
    """`value` is Vespa's JSON or a literal."""
    if type.mapped:
        return Tensor._of(type, blocks_of(value, type))
    return (values.from_literal if isinstance(value, str) else values.from_json)(value, type)


def collection_value(feature: str, collection: Any, type: Type) -> Tensor:
    return Tensor._of(type, from_collection(feature, collection, type))


def strings_as_numbers(value: Any) -> Any:
    """One document's value, or a batch of them."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [string_value(item) if isinstance(item, str) else item for item in value]
    return string_value(value) if isinstance(value, str) else value


def with_strings_hashed(profile: Profile, given: Mapping[str, Any]) -> dict[str, Any]:
    """Text for a feature that is declared a string is one, even if it looks like a number."""
    hashed = dict(given)
    for name, value in given.items():
        if name in profile.features and profile.features[name].is_string:
            hashed[name] = strings_as_numbers(
                values.without_quotes(value) if isinstance(value, str) else value
            )
    return hashed


def is_batch(value: Any) -> bool:
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def as_batch(documents: Sequence[Array | Tensor], type: Type) -> Any:
    return list(documents) if type.mapped else np.array(documents, type.dtype.numpy).reshape(-1, *type.shape)
