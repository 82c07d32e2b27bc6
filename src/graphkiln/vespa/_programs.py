"""From expressions and rank profiles to programs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from graphkiln.frontends.vespa.language.parser import parse_text
from graphkiln.frontends.vespa.language.printer import format_expression
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program
from graphkiln.vespa._loading import OUTPUT, expression_output, name_list, profile_path
from graphkiln.vespa._recipes import VespaRecipe


def type_of(expression: str, inputs: Mapping[str, str] | None = None) -> str:
    """The type of an expression, given its features' types, such as `{"query(q)": "tensor<float>(x[8])"}`."""
    return str(expression_output(expression, inputs).lower().output_types[OUTPUT])


def format(expression: str) -> str:
    """An expression on one line, bracketed so that Vespa's Java parser groups it as its C++ parser does."""
    return format_expression(parse_text(expression))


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
    output, have one more in front, for the documents. A value with a mapped dimension goes in as a `Tensor`
    or as Vespa's JSON, and comes out as a `Tensor`; in a batch, as a list of those.
    """
    arguments = {"expression": expression, "inputs": inputs, "batch": name_list(batch)}
    return _compiled(VespaRecipe(arguments, Options(target, threads)))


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
    arguments = {
        "path": profile_path(path),
        "outputs": None if outputs is None else name_list(outputs),
        "profile": profile,
        "inputs": inputs,
        "batch": name_list(batch),
    }
    return _compiled(VespaRecipe(arguments, Options(target, threads)))


def _compiled(recipe: VespaRecipe) -> Program:
    return recipe.read().adapted(recipe.compile())
