"""Features' values as people type them and as Vespa logs them, made into what a program takes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.frontends.vespa import values
from graphkiln.frontends.vespa.language.types import SCALAR, Type
from graphkiln.ir import Array
from graphkiln.vespa._tensor import Tensor, blocks_of

_SPECIAL_NUMBER = re.compile(r"NaN|[+-]?Infinity")


def stated_type(value: Any) -> str | None:
    """The type that a value says it has."""
    if isinstance(value, Tensor):
        return value.type
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        return value["type"]
    return value.partition(":")[0] if isinstance(value, str) and values.is_typed_literal(value) else None


def feature_value(value: Any, type: Type) -> Array | Tensor:
    """`value` is Vespa's JSON or a literal. A word where a scalar is wanted is a string."""
    if type.mapped:
        return Tensor._of(type, blocks_of(value, type))
    if not isinstance(value, str):
        return values.from_json(value, type)
    is_word = value[:1].isalpha() and not (values.is_typed_literal(value) or _SPECIAL_NUMBER.fullmatch(value))
    return values.from_literal(f'"{value}"' if is_word and type == SCALAR else value, type)


def as_batch(documents: Sequence[Array | Tensor], type: Type) -> Any:
    return list(documents) if type.mapped else np.array(documents, type.dtype.numpy).reshape(-1, *type.shape)
