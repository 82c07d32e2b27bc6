"""Has a target generate code: for the usual inputs, or as a *variant*, for inputs that break its guesses."""

from __future__ import annotations

from typing import Protocol

from graphkiln.ir import Module
from graphkiln.passes.skipping import with_zeroed_padding
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Executable, Tensors
from graphkiln.signature import Spec
from graphkiln.support.progress import showing_progress
from graphkiln.targets import target_named


class Lowerable(Protocol):
    """What a frontend has read and checked."""

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]  # as declared; the code's own take their place
    files: dict[str, str]  # the paths of external data, by location
    cacheable: bool  # whether the files and the options alone decide the code

    def lower(self, example: Tensors | None = None) -> Module:
        """The graph for the usual inputs, or for inputs like `example`."""


def as_asked(module: Module, options: Options) -> Module:
    """With the options that change what a model means, and so hold on every target."""
    return with_zeroed_padding(module) if options.skip_padding else module


def build(module: Module, options: Options) -> Executable:
    with showing_progress("compiling"):
        return target_named(options.target).build(as_asked(module, options), options)
