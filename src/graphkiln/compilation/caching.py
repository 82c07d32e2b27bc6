"""Takes a program's code from the disk cache, or compiles it and leaves it there for the next process."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from graphkiln.compilation.recipe import Recipe, entry_of, refusing_without_memory
from graphkiln.runtime.cache import Slot
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program


class NotingSlot(Slot):
    """Notes the files of external data that it looks at, by location."""

    def __init__(self, model: str | bytes, settings: object) -> None:
        super().__init__(model, settings)
        self.data_files: dict[str, str] = {}

    def _data_file(self, location: str) -> str:
        return self.data_files.setdefault(location, super()._data_file(location))


def cache_slot(
    model: Any, shapes: Mapping[str, Any] | None, options: Options, purpose: str = ""
) -> NotingSlot | None:
    """The place for this model's code. None if it has none: only native code for a path or bytes does.

    `purpose` tells apart programs that are made from one model in different ways.
    """
    if options.target != "cpu":
        return None
    with suppress(OSError, TypeError, ValueError):  # the reader explains what is wrong
        pinned = shapes and {name: list(shape) for name, shape in dict(shapes).items()}
        registry = sys.modules.get("graphkiln.frontends.onnx.registry")  # users may replace an operator
        settings = options.code_settings, pinned, sorted(getattr(registry, "CUSTOM", ())), purpose
        if isinstance(model, str | os.PathLike):
            return NotingSlot(os.fsdecode(model), settings)
        if isinstance(model, bytes):
            return NotingSlot(model, settings)
    return None


@refusing_without_memory()
def compile_cached(recipe: Recipe, slot: Slot | None) -> Program:
    if slot is None:
        return recipe.compile()
    if entry := slot.load():
        return recipe.program_with(entry)
    with slot.filling():
        if entry := slot.load():  # another process has made it meanwhile
            return recipe.program_with(entry)
        program = recipe.compile(source := recipe.read())
        if source.cacheable and (entry := entry_of(program)):
            return recipe.program_with(slot.store(entry, source.files))  # now processes share the weights
        return program
