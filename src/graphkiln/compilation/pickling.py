"""A pickled program is the bytes of a `.kiln` file, and its number of threads."""

from __future__ import annotations

import importlib
import io
import mmap
from typing import Any

from graphkiln.compilation.saving import Contents
from graphkiln.runtime.saved import Saved


def pickled(contents: Contents) -> tuple[Any, ...]:
    """The value for `__reduce__`. Its function's name is part of the format, so every release has it."""
    contents.write(file := io.BytesIO())
    return importlib.import_module("graphkiln.recipes")._unpickle, (file.getvalue(), contents.options.threads)


def unpickled(contents: bytes) -> Saved:
    aligned = mmap.mmap(-1, len(contents), access=mmap.ACCESS_COPY)  # kernels need their weights aligned
    aligned.write(contents)
    return Saved(memoryview(aligned), "a pickled program")
