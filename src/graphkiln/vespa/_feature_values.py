"""Features' values as people type them and as Vespa logs them, made into what a program takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkiln.frontends.vespa import values
from graphkiln.frontends.vespa.language.types import SCALAR, Type
from graphkiln.frontends.vespa.mapped.values import from_labels, from_weighted_set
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


def collection_value(feature: str) -> Callable[[Any, Type], Tensor]:
    """Reads the field or the query's value that a feature such as `tensorFromLabels(..)` is made from."""
    read = from_labels if feature.startswith("tensorFromLabels(") else from_weighted_set
    return lambda collection, type: Tensor._of(type, read(collection, type))


def as_batch(documents: Sequence[Array | Tensor], type: Type) -> Any:
    return list(documents) if type.mapped else np.array(documents, type.dtype.numpy).reshape(-1, *type.shape)
