"""Runs a profile or an expression on features that people type or keep in files, and gives Vespa's JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.vespa import values
from graphkiln.frontends.vespa.language.types import SCALAR, Type
from graphkiln.frontends.vespa.profiles.profile import canonical_feature
from graphkiln.ir import Array
from graphkiln.runtime.options import Options
from graphkiln.support.files import read_arrays
from graphkiln.vespa._adapter import program_for
from graphkiln.vespa._feature_values import as_batch, is_batch, stated_type, typed_value, with_strings_hashed
from graphkiln.vespa._loading import expression_output, profile_outputs
from graphkiln.vespa._tensor import Tensor


class Evaluation:
    """A compiled profile or expression, with the inputs to run it on."""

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
        """`given` holds what `read_value` and `read_features` return. What nothing reads is ignored."""
        given = {canonical_feature(name): value for name, value in given.items()}
        types = {canonical_feature(name): type for name, type in types.items()}
        batch = [canonical_feature(name) for name in batch]
        stated = {
            name: stated_type(_first(value) if name in batch else value) for name, value in given.items()
        }
        if source.lower().endswith((".sd", ".profile")):
            wanted = profile_outputs(Path(source), outputs, profile, types, batch)
            declared = wanted.profile.features
            wanted.profile.declare({name: x for name, x in stated.items() if x and name not in declared})
        else:
            wanted = expression_output(source, {name: x for name, x in stated.items() if x} | types, batch)
        self._lowered, self._is_batched = wanted.lower(given, takes_all=False), bool(batch)
        self.inputs = {name: given[name] for name in self._lowered.collections.values() if name in given}
        needed = self._lowered.needed
        constants = wanted.profile.features.keys() - self._lowered.input_types.keys()
        for name, value in with_strings_hashed(wanted.profile, given).items():
            if name.startswith("constant(") and name in constants:
                raise InputError(f"{name} is a constant, not an input")
            if name in needed and name not in self.inputs:
                try:
                    self.inputs[name] = (_documents if name in batch else typed_value)(value, needed[name])
                except ModelError as error:
                    raise InputError(f"{name}: {error}") from None
        self.program = program_for(self._lowered, options)

    def results(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, result in self.program.run(self.inputs).items():
            type = self._lowered.output_types[name]
            results[name] = (
                [_to_json(x, type) for x in result] if self._is_batched else _to_json(result, type)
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
    if text[:1].isdigit():  # only the feature's type tells a number, such as 1020 or 1E05, from hexadecimal
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _first(documents: Any) -> Any:
    return documents[0] if isinstance(documents, list) and documents else None


def _documents(value: Any, type: Type) -> Any:
    if not is_batch(value):
        raise ModelError("it is in the batch, so it needs a list with a value for each document")
    return as_batch([typed_value(each, type) for each in value], type)


def _to_json(result: Array | Tensor, type: Type) -> Any:
    if isinstance(result, Tensor):
        return result.to_json()
    cells: Array = np.asarray(result).astype(np.float64 if type.cell == "double" else np.float32)
    numbers = cells.astype(str).astype(np.float64).astype(object)  # a float's shortest digits
    for name, is_special in ("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf):
        numbers[is_special(cells)] = name
    return numbers.tolist() if type == SCALAR else {"type": str(type), "values": numbers.tolist()}
