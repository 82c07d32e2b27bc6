"""The disk cache of compiled programs. Nothing that goes wrong with it is an error: it is only skipped."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from graphkiln.runtime import system
from graphkiln.runtime.artifact import Artifact
from graphkiln.runtime.digests import digest_of, own_code_digest
from graphkiln.runtime.entries import Entry, read_entry
from graphkiln.runtime.spool import Spool

MAX_BYTES = 10 * 2**30
MAX_FILES = 2000
_LONGEST_WAIT_SECONDS = 600  # then the other process is taken to be stuck, and this one compiles too
_SUFFIXES = (".entry", ".files", ".variants", ".digest", ".lock", ".partial", ".tilings", ".converted")


def cache_folder() -> str:
    if folder := os.environ.get("GRAPHKILN_CACHE"):
        return folder
    import platformdirs  # slow to import

    return platformdirs.user_cache_dir("graphkiln")


class Place:
    """A name in the cache, which is a digest of all that decides what is kept under it."""

    def __init__(self, folder: str, description: str) -> None:
        self.folder, self._name = folder, digest_of(description.encode())

    @classmethod
    def root(cls, settings: object) -> Place:
        """Of all that this build compiles under these settings. Raises `OSError` if there is no cache."""
        os.makedirs(folder := cache_folder(), mode=0o700, exist_ok=True)
        return cls(folder, repr((settings, sys.platform, own_code_digest())))

    def within(self, name: str) -> Place:
        return Place(self.folder, self._name + name)

    def path(self, suffix: str) -> str:
        return os.path.join(self.folder, self._name + suffix)

    def load(self, lenders: Iterable[Artifact] = ()) -> Entry | None:
        with suppress(OSError, ValueError):
            entry = read_entry(self.path(".entry"), lenders)
            mark_used(self.path(".entry"))
            return entry
        return None

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Other processes wait here, and then find the entry made. One that dies lets go of the lock."""
        with ExitStack() as held:
            with suppress(OSError):
                held.enter_context(system.file_lock(self.path(".lock"), _LONGEST_WAIT_SECONDS))
            yield

    def spool(self) -> Spool:
        return Spool(self.path(f".{os.urandom(8).hex()}.partial"), partial(_make_room, self.folder))

    def store(self, entry: Entry, spool: Spool) -> Entry | None:
        """Gives the entry as mapped from the cache, or None if it cannot be kept."""
        with suppress(OSError):
            spool.finish(entry, self.path(".entry"))
            return self.load(artifact.lender for artifact in entry.artifacts if artifact.lender)
        return None


def mark_used(path: str) -> None:
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), os.stat(path).st_mtime_ns))


def cache_files(folder: str) -> list[tuple[float, int, str]]:
    """When each was last used, its size and its path. Files that the cache did not make are left out."""
    files = []
    for file in os.scandir(folder):
        with suppress(OSError):
            if file.name.endswith(_SUFFIXES) and len(file.name.partition(".")[0]) == len(digest_of(b"")):
                files.append((file.stat().st_atime, file.stat().st_size, file.path))
    return files


def _make_room(folder: str, incoming_bytes: int) -> None:
    """Remove the cache's least recently used files until there is room."""
    if incoming_bytes > MAX_BYTES:
        raise OSError("it is larger than the whole cache")
    total = incoming_bytes
    for count, (_, size, path) in enumerate(sorted(cache_files(folder), reverse=True)):
        total += size
        if total > MAX_BYTES or count >= MAX_FILES:
            with suppress(OSError):
                os.remove(path)
