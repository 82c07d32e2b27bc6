"""Reads an expression or a rank profile, and picks the outputs to compute."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.frontends.vespa.outputs import Outputs, usual_outputs
from graphkiln.frontends.vespa.profiles.paths import noted
from graphkiln.frontends.vespa.profiles.profile import Profile
from graphkiln.frontends.vespa.profiles.schema import read_profile
from graphkiln.ir import Module

OUTPUT = "value"


def expression_output(
    expression: str, inputs: Mapping[str, str] | None, batch: Sequence[str] = ()
) -> Outputs:
    profile = Profile()
    profile.declare(inputs or {})
    return Outputs(profile, {OUTPUT: expression}, name_list(batch), OnnxReader())


def profile_outputs(
    path: Path,
    outputs: Sequence[str] | None,
    name: str | None,
    inputs: Mapping[str, str] | None,
    batch: Sequence[str],
) -> Outputs:
    profile = read_profile(path, name)
    profile.declare(inputs or {})
    if not (outputs := usual_outputs(profile) if outputs is None else name_list(outputs)):
        raise ModelError(f"the profile in {path} has no phase or function to compute")
    return Outputs(profile, {output: output for output in outputs}, name_list(batch), OnnxReader())


def profile_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"a rank profile is given by its path, not as a {type(path).__name__}")
    return Path(path)


def name_list(names: Collection[str]) -> list[str]:
    """One name may stand for a list of it."""
    if not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
        raise GraphkilnError(f"expected a list of names, not {names!r}")
    return [names] if isinstance(names, str) else list(names)


class OnnxReader:
    """Imports the ONNX frontend only for a profile that has a model."""

    def input_names(self, path: Path) -> list[str]:
        from graphkiln.frontends.onnx import read_model

        with _errors_of(path):
            return [name for name, spec in read_model(path).inputs.items() if spec.required]

    def lower(self, path: Path, shapes: Mapping[str, Sequence[int]]) -> Module:
        from graphkiln.frontends.onnx import read_model

        with _errors_of(path):
            source = read_model(noted(path), shapes)
            for location, file in source.files.items():
                noted(Path(file), path.parent / location)
            return source.lower()


@contextmanager
def _errors_of(model: Path) -> Iterator[None]:
    try:
        yield
    except GraphkilnError as error:
        raise ModelError(f"{model.name}: {str(error).replace('`shapes`', 'the profile')}") from None
