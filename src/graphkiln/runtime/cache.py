"""The disk cache of compiled programs. Nothing that goes wrong with it is an error: it is only skipped."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from graphkiln.errors import ModelError
from graphkiln.runtime import system
from graphkiln.runtime.digests import digest_of, file_digest, identity, last_change, own_code_digest
from graphkiln.runtime.entries import Entry, read_entry, stamp, write_entry
from graphkiln.support.files import external_file

MAX_BYTES = 10 * 2**30
MAX_FILES = 2000
_LONGEST_WAIT_SECONDS = 600  # then the other process is taken to be stuck, and this one compiles too
_SUFFIXES = (".entry", ".files", ".digest", ".lock", ".partial")


def cache_folder() -> str:
    if folder := os.environ.get("GRAPHKILN_CACHE"):
        return folder
    import platformdirs  # slow to import

    return platformdirs.user_cache_dir("graphkiln")


class Slot:
    """The cache's place for one model, a path or bytes, under some settings. Raises `OSError` if it has none.

    An entry's name is a digest of all that decides its contents, external data included. A small note for
    the model lists the locations of that data. They are looked up anew each time, since models that differ
    only in their data share the note.
    """

    def __init__(self, model: str | bytes, settings: object) -> None:
        self._model, self._folder = model, cache_folder()
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        self._identity = identity(model) if isinstance(model, str) else ""
        self.model_digest = file_digest(model, self._folder) if isinstance(model, str) else digest_of(model)
        self._opened = time.time_ns()
        self._key = digest_of(repr((self.model_digest, settings, sys.platform, own_code_digest())).encode())

    def load(self) -> Entry | None:
        with suppress(OSError, ValueError, TypeError, RecursionError, ModelError):
            with open(self._path(self._key, ".files")) as note:
                path = self._entry_path(json.load(note))
            entry = read_entry(path)
            with suppress(OSError):
                os.utime(path, ns=(time.time_ns(), os.stat(path).st_mtime_ns))
            return entry
        return None

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Other processes wait here, and then find the entry made. One that dies lets go of the lock."""
        from filelock import FileLock  # slow to import

        with ExitStack() as held:
            with suppress(OSError):
                held.enter_context(FileLock(self._path(self._key, ".lock"), _LONGEST_WAIT_SECONDS))
            yield

    def store(self, entry: Entry, locations: Collection[str]) -> Entry:
        """Gives the entry as mapped from the cache, or else unchanged."""
        if entry.artifact.weights.size > MAX_BYTES:
            return entry
        partial = self._path(f"{self._key}.{os.getpid()}", ".partial")
        try:
            path = self._entry_path(locations)
            if self._has_changed(locations):
                return entry
            _evict(self._folder, entry.artifact.weights.size)
            with open(partial, "wb") as file:
                write_entry(file, entry)
            stamp(partial)
            system.replace(partial, path)
            with open(self._path(self._key, ".files"), "w") as note:
                json.dump(list(locations), note)
            return read_entry(path)
        except (OSError, ValueError, ModelError):
            with suppress(OSError):
                os.remove(partial)
            return entry

    def _has_changed(self, locations: Iterable[str]) -> bool:
        """Whether a file was written to while it was being compiled."""
        if isinstance(self._model, str) and identity(self._model) != self._identity:
            return True
        return any(last_change(os.stat(self._data_file(name))) > self._opened for name in locations)

    def _entry_path(self, locations: Iterable[str]) -> str:
        digests = [file_digest(self._data_file(location), self._folder) for location in locations]
        return self._path(digest_of("".join([self._key, *digests]).encode()), ".entry")

    def _data_file(self, location: str) -> str:
        if not isinstance(self._model, str):
            raise ValueError("a model in memory has no folder")
        return external_file(self._model, location)

    def _path(self, name: str, suffix: str) -> str:
        return os.path.join(self._folder, name + suffix)


def cache_files(folder: str) -> list[tuple[float, int, str]]:
    """When each was last used, its size and its path. Files that the cache did not make are left out."""
    files = []
    for file in os.scandir(folder):
        with suppress(OSError):
            if file.name.endswith(_SUFFIXES) and len(file.name.partition(".")[0]) == len(digest_of(b"")):
                files.append((file.stat().st_atime, file.stat().st_size, file.path))
    return files


def _evict(folder: str, incoming_bytes: int) -> None:
    """Remove the cache's least recently used files until there is room."""
    total = incoming_bytes
    for count, (_, size, path) in enumerate(sorted(cache_files(folder), reverse=True)):
        total += size
        if total > MAX_BYTES or count >= MAX_FILES:
            with suppress(OSError):
                os.remove(path)
