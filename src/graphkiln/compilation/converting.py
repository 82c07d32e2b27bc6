"""Keeps the ONNX form of other frameworks' models in the cache, and compiles it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import graphkiln.frontends
from graphkiln.compilation.caching import cache_slot, compile_cached
from graphkiln.compilation.onnx_recipe import MODEL_FILE, Shapes, plain_shapes, read_bundle
from graphkiln.compilation.recipe import Recipe
from graphkiln.errors import GraphkilnError
from graphkiln.runtime.cache import cache_folder
from graphkiln.runtime.digests import code_digest, digest_of
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program
from graphkiln.runtime.saved import Bundle, open_saved, replacing, write_saved

if TYPE_CHECKING:
    from graphkiln.frontends.onnx import OnnxSource

Files = Mapping[str, bytes | memoryview]  # the model, as `MODEL_FILE`, and its external data


def converted(frontend: str, key: object, convert: Callable[[], bytes]) -> bytes | memoryview:
    """What `convert` gives, now or in an earlier process. `key` is all that decides it, or None if unknown.

    It is kept as a `.kiln` file with no code, which has a checksum. A mapping of it outlasts its eviction.
    """
    if key is None:
        return convert()
    converter = code_digest(os.path.join(graphkiln.frontends.__path__[0], frontend))
    path = os.path.join(cache_folder(), digest_of(repr((converter, key)).encode()) + ".converted")
    with suppress(GraphkilnError, KeyError):
        return open_saved(path).source.files[MODEL_FILE]
    model = convert()
    with suppress(GraphkilnError), replacing(path) as file:
        write_saved(file, Bundle("onnx", {}, {MODEL_FILE: model}), {}, None, "")
    return model


def compile_converted(
    key: object, files: Callable[[], Files], shapes: Shapes | None, options: Options
) -> Program:
    """`key` stands for the contents of `files`, which are asked for only when there is code to make."""
    slot = None if key is None else cache_slot(repr(key).encode(), shapes, options, "converted")
    program = compile_cached(recipe := _ConvertedRecipe(files, shapes, options), slot)
    recipe.shapes = plain_shapes(shapes)  # they have been checked, and the caller may now change them
    return program


class _ConvertedRecipe(Recipe):
    def __init__(self, files: Callable[[], Files], shapes: Shapes | None, options: Options) -> None:
        self._files, self.shapes, self.options = files, shapes, options

    def read(self) -> OnnxSource:
        return read_bundle(self.bundle())

    def bundle(self) -> Bundle:
        return Bundle("onnx", {"shapes": self.shapes}, self._files())
