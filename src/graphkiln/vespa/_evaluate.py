"""Runs a profile or an expression on features that people type or keep in files, and gives Vespa's JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.compilation.variants import build
from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.vespa import values
from graphkiln.frontends.vespa.language.types import SCALAR, Type
from graphkiln.frontends.vespa.profiles.profile import canonical_feature
from graphkiln.ir import Array
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program
from graphkiln.support.files import read_arrays
from graphkiln.vespa._loading import expression_output, profile_outputs


class Evaluation:
    """A compiled profile or expression, with the arrays to run it on."""

    def __init__(
        self,
        source: str,
        given: Mapping[str, Any],
        types: Mapping[str, str],
        outputs: Sequence[str] | None,
        profile: str | None,
        batch: Sequence[str],
        options: Options,
    ) -> None:
        """`given` holds what `read_value` and `read_features` return."""
        given = {canonical_feature(name): value for name, value in given.items()}
        types = {canonical_feature(name): type for name, type in types.items()}
        batch = [canonical_feature(name) for name in batch]
        implied = {name: _own_type(value, name in batch) for name, value in given.items()}
        if source.lower().endswith((".sd", ".profile")):
            wanted = profile_outputs(Path(source), outputs, profile, types, batch)
            declared = wanted.profile.features
            wanted.profile.declare({name: type for name, type in implied.items() if name not in declared})
        else:
            wanted = expression_output(source, implied | types, batch)
        self._lowered, self._is_batched = wanted.lower(given), bool(batch)
        self.inputs = {}
        for name, value in given.items():
            if (type := self._lowered.input_types.get(name)) is None:
                raise InputError(f"{name} is a constant, not an input")
            try:
                self.inputs[name] = _documents(value, type) if name in batch else _array(value, type)
            except ModelError as error:
                raise InputError(f"{name}: {error}") from None
        code = build(self._lowered.module, options.checked())  # for these very inputs, so it has no variant
        self.program = Program(self._lowered.specs, code.outputs, code, lambda example: code)

    def results(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, array in self.program.run(self.inputs).items():
            type = self._lowered.output_types[name]
            results[name] = (
                [_to_json(row, type) for row in array] if self._is_batched else _to_json(array, type)
            )
        return results


def read_features(path: Path) -> dict[str, Any]:
    """A JSON object of features, such as the `matchfeatures` of a hit."""
    if not isinstance(features := values.read_json(path), dict):
        raise InputError(f"{path} must hold a JSON object with a value for each feature")
    return features


def read_value(text: str) -> Any:
    """The name of a `.json` or `.npy` file, JSON, or a literal."""
    if text.lower().endswith(".npy"):
        return read_arrays(text)
    if text.lower().endswith((".json", ".lz4")):
        return values.read_json(Path(text))
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _own_type(value: Any, is_batched: bool) -> str:
    """The type that a value states, for a feature that nothing declares."""
    if is_batched and isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        return value["type"]
    return value.partition(":")[0] if isinstance(value, str) and values.is_typed_literal(value) else "double"


def _array(value: Any, type: Type) -> Array:
    if not isinstance(value, str):
        return values.from_json(value, type)
    is_word = value[:1].isalpha() and not values.is_typed_literal(value)
    return values.from_literal(f'"{value}"' if is_word else value, type)


def _documents(value: Any, type: Type) -> Array:
    if not isinstance(value, list) and not getattr(value, "ndim", 0):
        raise ModelError("it is in the batch, so it needs a list with a value for each document")
    return np.array([_array(each, type) for each in value], type.dtype.numpy).reshape(-1, *type.shape)


def _to_json(array: Array, type: Type) -> Any:
    cells: Array = np.asarray(array).astype(np.float64 if type.cell == "double" else np.float32)
    numbers = cells.astype(str).astype(np.float64).astype(object)  # a float's shortest digits
    for name, is_special in ("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf):
        numbers[is_special(cells)] = name
    return numbers.tolist() if type == SCALAR else {"type": str(type), "values": numbers.tolist()}
