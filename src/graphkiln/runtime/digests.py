"""Digests of files, remembered so that a large model is hashed only when it has changed."""

from __future__ import annotations

import hashlib
import mmap
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING

from graphkiln.runtime import topology
from graphkiln.support.files import drop_pages

if TYPE_CHECKING:
    from xxhash import xxh3_128

_SETTLING_NANOSECONDS = 2 * 10**9  # a newer file could change again without its timestamps showing it
_BLOCK_BYTES, _MOST_THREADS = 8 << 20, 8


def digest_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def weights_hash() -> xxh3_128:
    """For bytes that graphkiln has packed itself. It is many times quicker, but does not resist forgery."""
    from xxhash import xxh3_128  # a start from the cache has no use for it

    return xxh3_128()


def weights_digest(weights: memoryview) -> str:
    (total := weights_hash()).update(weights)
    return total.hexdigest()


def identity(path: str | os.PathLike[str]) -> str:
    """Changes when the file does."""
    status = os.stat(path)
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def last_change(status: os.stat_result) -> int:
    """In nanoseconds. On Windows, `st_ctime` is when the file was created."""
    return max(status.st_ctime_ns, status.st_mtime_ns) if sys.platform == "win32" else status.st_ctime_ns


def file_digest(path: str, folder: str) -> str:
    def measure() -> str:
        with open(path, "rb") as file:
            is_empty = not os.fstat(file.fileno()).st_size
            contents = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return contents_digest(memoryview(contents))

    return remembered(path, folder, "sha256 by blocks", measure)


def contents_digest(contents: memoryview) -> str:
    """A digest of the digests of its blocks, which several threads can work out."""

    def block_digest(start: int) -> str:
        digest = digest_of(contents[start : start + _BLOCK_BYTES])
        drop_pages(contents)
        return digest

    if len(starts := range(0, len(contents), _BLOCK_BYTES)) <= 1:
        return digest_of(block_digest(0).encode())
    from graphkiln.support.threads import Crew

    with Crew(min(topology.usable_cores(), _MOST_THREADS)) as crew:
        for start in starts:
            crew.start(partial(block_digest, start))
        return digest_of("".join(crew.results()).encode())


def remembered(path: str, folder: str, kind: str, measure: Callable[[], str]) -> str:
    """What `measure` gave for this file, if it has not changed since. `folder` holds what is remembered."""
    status, known = os.stat(path), identity(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"{path} is not a regular file")
    note = os.path.join(folder, digest_of(os.fsencode(kind + os.path.realpath(path))) + ".digest")
    with suppress(OSError, ValueError), open(note) as file:
        measured, digest, again = file.read().split("\n")  # it is written twice, so that damage shows
        if measured == known and again == digest:
            return digest
    digest = measure()
    if time.time_ns() - last_change(status) > _SETTLING_NANOSECONDS:
        with suppress(OSError), open(note, "w") as file:
            file.write(f"{known}\n{digest}\n{digest}")
    return digest


@cache
def own_code_digest() -> str:
    """Of graphkiln's source, so that no entry outlives the code that made it."""
    return code_digest(os.path.dirname(os.path.dirname(__file__)))


def code_digest(package: str) -> str:
    total, folders = hashlib.sha256(), [package]
    for folder in folders:
        for file in sorted(os.scandir(folder), key=attrgetter("name")):
            if not file.is_dir():
                descriptor = os.open(file.path, os.O_RDONLY)  # a file object would double the time
                while block := os.read(descriptor, 1 << 16):
                    total.update(block)
                os.close(descriptor)
            elif file.name != "__pycache__":
                folders.append(file.path)
    return total.hexdigest()
