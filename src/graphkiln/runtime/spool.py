"""An entry of the cache while it is being made. Weights are packed straight into it, not into memory."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from graphkiln.runtime import system
from graphkiln.runtime.entries import Entry, stamp, write_after_weights, write_entry


class Spool:
    """Leaving it as a context removes the file, unless it was finished. What is mapped from it stays valid.

    `make_room` is given the bytes of the weights, and raises `OSError` if there can be no room for them.
    """

    def __init__(self, path: str, make_room: Callable[[int], None]) -> None:
        self._path, self._make_room = path, make_room
        self._held: np.ndarray[Any, Any] | None = None

    def __enter__(self) -> Spool:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            os.remove(self._path)

    def hold(self, chunks: Iterable[memoryview], size: int) -> np.ndarray[Any, Any] | None:
        """Writes weights, and maps them. None if it cannot."""
        if sys.platform != "win32":  # which cannot rename a file that is mapped in this way
            with suppress(OSError):
                self._make_room(size)
                with open(self._path, "x+b") as file:
                    file.writelines(chunks)
                    file.flush()
                    self._held = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        return self._held

    def finish(self, entry: Entry, path: str) -> None:
        """Raises `OSError` if the entry cannot be kept at `path`."""
        if len(entry.artifacts) == 1 and entry.artifacts[0].weights is self._held:
            with open(self._path, "r+b") as file:  # an error if the cache was cleared meanwhile
                file.seek(0, os.SEEK_END)
                write_after_weights(file, entry)
        else:
            self._make_room(entry.weight_bytes)
            self.__exit__()
            with open(self._path, "xb") as file:
                write_entry(file, entry)
        stamp(self._path)
        system.replace(self._path, path)
