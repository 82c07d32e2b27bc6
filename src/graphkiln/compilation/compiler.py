"""Joins a frontend to a target."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping

from graphkiln.errors import NeedsExample
from graphkiln.ir import Module
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Executable, Program, Tensors
from graphkiln.signature import Spec
from graphkiln.support.progress import showing_progress


def build(module: Module, options: Options) -> Executable:
    with showing_progress("compiling"):
        return importlib.import_module(f"graphkiln.targets.{options.target}").build(module, options)


def build_usual(lower: Callable[[Tensors | None], Module], options: Options) -> Executable | None:
    """None if there can be no code until a run's inputs are seen."""
    try:
        return build(lower(None), options)
    except NeedsExample:
        return None


def build_program(
    inputs: Mapping[str, Spec],
    outputs: Mapping[str, Spec],
    lower: Callable[[Tensors | None], Module],
    options: Options,
) -> Program:
    """`lower(example)` gives the module for the usual inputs, or for inputs like the example.

    The declared `outputs` stand only if there is no code until the first run.
    """
    usual = build_usual(lower, options)
    return Program(inputs, usual.outputs if usual else outputs, usual, lambda x: build(lower(x), options))
