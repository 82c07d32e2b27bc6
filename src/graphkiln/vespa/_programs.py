"""From expressions and rank profiles to programs."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from graphkiln.compiler import build_program
from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.frontends.vespa.parser import parse
from graphkiln.frontends.vespa.printer import format_expression
from graphkiln.frontends.vespa.profile import Profile
from graphkiln.frontends.vespa.ranker import Lowered, Ranker, usual_outputs
from graphkiln.frontends.vespa.schema import read_profile
from graphkiln.frontends.vespa.source import Span
from graphkiln.ir import Module
from graphkiln.options import Options
from graphkiln.runtime.program import Program, Tensors

OUTPUT = "value"


def type_of(expression: str, inputs: Mapping[str, str] | None = None) -> str:
    """The type of an expression, given its features' types, such as `{"query(q)": "tensor<float>(x[8])"}`."""
    return str(expression_ranker(expression, inputs).lower().output_types[OUTPUT])


def format(expression: str) -> str:
    """An expression on one line, bracketed so that Vespa's Java parser groups it as its C++ parser does."""
    return format_expression(parse(Span.of(expression)))


def compile(
    expression: str,
    inputs: Mapping[str, str] | None = None,
    *,
    batch: Sequence[str] = (),
    target: str = "cpu",
    threads: int | None = None,
) -> Program:
    """Compile one expression. The program takes the features in `inputs`, and has one output, "value".

    Arrays have their axes in the sorted order of the dimensions' names. The features in `batch`, and the
    output, have one more in front, for the documents.
    """
    ranker = expression_ranker(expression, inputs, batch)
    return program_of(ranker, ranker.lower(), Options(target, threads))


def load(
    path: str | os.PathLike[str],
    outputs: Sequence[str] | None = None,
    *,
    profile: str | None = None,
    inputs: Mapping[str, str] | None = None,
    batch: Sequence[str] = (),
    target: str = "cpu",
    threads: int | None = None,
) -> Program:
    """Compile a rank profile from a `.profile` file, or the one named `profile` from a schema.

    `outputs` are phases, such as "first-phase", functions or expressions; by default, the phases. `inputs`
    gives the types of features that the files do not declare. `batch` is as for `compile`.
    """
    ranker = profile_ranker(Path(path), outputs, profile, inputs, batch)
    return program_of(ranker, ranker.lower(), Options(target, threads))


def expression_ranker(expression: str, inputs: Mapping[str, str] | None, batch: Sequence[str] = ()) -> Ranker:
    profile = Profile()
    profile.declare(inputs or {})
    return Ranker(profile, {OUTPUT: expression}, _listed(batch), OnnxReader())


def profile_ranker(
    path: Path,
    outputs: Sequence[str] | None,
    name: str | None,
    inputs: Mapping[str, str] | None,
    batch: Sequence[str],
) -> Ranker:
    profile = read_profile(path, name)
    profile.declare(inputs or {})
    if not (outputs := usual_outputs(profile) if outputs is None else _listed(outputs)):
        raise ModelError(f"the profile in {path} has no phase or function to compute")
    return Ranker(profile, {output: output for output in outputs}, _listed(batch), OnnxReader())


def program_of(ranker: Ranker, usual: Lowered, options: Options) -> Program:
    def lower(example: Tensors | None) -> Module:
        return usual.module if example is None else ranker.lower(example).module

    return build_program(usual.specs, usual.module.outputs, lower, options.checked())


def _listed(names: Collection[str]) -> list[str]:
    if not isinstance(names, Collection):
        raise GraphkilnError(f"expected a list of names, not {names!r}")
    return [names] if isinstance(names, str) else list(names)


class OnnxReader:
    """Imports the ONNX frontend only for a profile that has a model."""

    def input_names(self, path: Path) -> list[str]:
        from graphkiln.frontends.onnx import read_model

        return [name for name, spec in read_model(path).inputs.items() if spec.required]

    def lower(self, path: Path, shapes: Mapping[str, Sequence[int]]) -> Module:
        from graphkiln.frontends.onnx import read_model

        try:
            return read_model(path, shapes).lower()
        except GraphkilnError as error:
            raise ModelError(f"{path.name}: {str(error).replace('`shapes`', 'the profile')}") from None
