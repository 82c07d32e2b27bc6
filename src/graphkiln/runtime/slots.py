"""Finds a model's code in the cache from the contents of its files, without reading it as a model."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress

from graphkiln.errors import ModelError
from graphkiln.runtime.cache import Place, mark_used
from graphkiln.runtime.digests import contents_digest, file_digest, identity, last_change
from graphkiln.runtime.entries import Entry
from graphkiln.runtime.spool import Spool
from graphkiln.support.files import external_file

_MOST_VARIANTS = 64  # that are tried before another is compiled
_TROUBLE = OSError, ValueError, TypeError, RecursionError, ModelError


class Slot:
    """The cache's place for one model, a path or bytes, under some settings. Raises `OSError` if it has none.

    An entry's name is a digest of all that decides its contents, external data included. A small note for
    the model lists the locations of that data. They are looked up anew each time, since models that differ
    only in their data share the note. Another note, for the entry, lists its variants.
    """

    def __init__(self, model: str | bytes, settings: object) -> None:
        self._model, root = model, Place.root(settings)
        self._identity = identity(model) if isinstance(model, str) else ""
        self._notes = root.within(
            file_digest(model, root.folder) if isinstance(model, str) else contents_digest(memoryview(model))
        )
        self._opened = time.time_ns()
        self.data_files: dict[str, str] = {}  # of the entry that was loaded or stored, by location
        self._entry: Place | None = None

    def load(self) -> Entry | None:
        with suppress(*_TROUBLE):
            with open(path := self._notes.path(".files")) as note:
                files = {location: self._data_file(location) for location in json.load(note)}
            if entry := (place := self._place_with(files.values())).load():
                mark_used(path)
                self.data_files, self._entry = files, place
                return entry
        return None

    def filling(self) -> AbstractContextManager[None]:
        return self._notes.filling()

    def spool(self) -> Spool:
        return self._notes.spool()

    def store(self, entry: Entry, data_files: Mapping[str, str], spool: Spool) -> Entry | None:
        """Gives the entry as mapped from the cache, or None if it cannot be kept."""
        with suppress(*_TROUBLE):
            place = self._place_with(data_files.values())
            if self._is_current(data_files.values()) and (stored := place.store(entry, spool)):
                with open(self._notes.path(".files"), "w") as note:
                    json.dump(list(data_files), note)
                self.data_files, self._entry = dict(data_files), place
                return stored
        return None

    def variant_place(self, name: str) -> Place | None:
        """None unless the entry is in the cache. The names of variants mean nothing apart from it."""
        return self._entry and self._entry.within(name)

    def variant_places(self) -> list[Place]:
        """The oldest first."""
        return [place for name in self._variant_names() if (place := self.variant_place(name))]

    def list_variant(self, name: str) -> None:
        with suppress(*_TROUBLE):
            if (
                self._entry
                and self._is_current(self.data_files.values())
                and name not in self._variant_names()
            ):
                with open(self._entry.path(".variants"), "a") as note:
                    note.write(f"\n{name}")

    def _variant_names(self) -> list[str]:
        with suppress(OSError):
            if self._entry:
                with open(path := self._entry.path(".variants"), encoding="ascii", errors="replace") as note:
                    names = note.read().split()
                mark_used(path)
                return names[-_MOST_VARIANTS:]
        return []

    def _is_current(self, data_files: Iterable[str]) -> bool:
        """Whether no file has been written to since the model's digest was taken."""
        if isinstance(self._model, str) and identity(self._model) != self._identity:
            return False
        return all(last_change(os.stat(path)) <= self._opened for path in data_files)

    def _place_with(self, data_files: Iterable[str]) -> Place:
        return self._notes.within("".join(file_digest(path, self._notes.folder) for path in data_files))

    def _data_file(self, location: str) -> str:
        if not isinstance(self._model, str):
            raise ValueError("a model in memory has no folder")
        return external_file(self._model, location)
