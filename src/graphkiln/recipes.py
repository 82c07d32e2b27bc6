"""Pickles name `graphkiln.recipes._unpickle`, so it stays here for good. The work is in `compilation`."""

from graphkiln.compilation.pickling import unpickled
from graphkiln.compilation.saved_recipe import SavedRecipe
from graphkiln.runtime.program import Program


def _unpickle(contents: bytes, threads: int | None) -> Program:
    return SavedRecipe(unpickled(contents), threads, None).open()
