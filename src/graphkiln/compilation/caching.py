"""Takes a program's code from the disk cache, or compiles it and leaves it there for the next process."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from graphkiln.compilation.recipe import Recipe, refusing_without_memory
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program
from graphkiln.runtime.slots import Slot


def cache_slot(
    model: Any, shapes: Mapping[str, Any] | None, options: Options, purpose: str = ""
) -> Slot | None:
    """The place for this model's code. None if it has none: only the cpu target's for a path or bytes does.

    `purpose` tells apart programs that are made from one model in different ways.
    """
    if options.target != "cpu":
        return None
    with suppress(OSError, TypeError, ValueError):  # the reader explains what is wrong
        pinned = shapes and {name: list(shape) for name, shape in dict(shapes).items()}
        registry = sys.modules.get("graphkiln.frontends.onnx.registry")  # users may replace an operator
        settings = options.code_settings, pinned, sorted(getattr(registry, "CUSTOM", ())), purpose
        if isinstance(model, str | os.PathLike):
            return Slot(os.fsdecode(model), settings)
        if isinstance(model, bytes):
            return Slot(model, settings)
    return None


@refusing_without_memory()
def compile_cached(recipe: Recipe, slot: Slot | None) -> Program:
    recipe.builder.slot = slot
    if slot is None:
        return recipe.compile()
    if entry := slot.load():
        return recipe.program_with(entry)
    with slot.filling():
        entry = slot.load()  # another process may have made it meanwhile
        return recipe.program_with(entry) if entry else recipe.compile()
