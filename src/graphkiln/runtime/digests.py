"""Digests of files, remembered so that a large model is hashed only when it has changed."""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

_SETTLING_NANOSECONDS = 2 * 10**9  # a newer file could change again without its timestamps showing it


def digest_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def weights_digest(pieces: Iterable[Any]) -> str:
    """Of bytes that graphkiln has packed itself. It is many times quicker, but does not resist forgery."""
    import xxhash  # a start from the cache has no use for it

    total = xxhash.xxh3_128()
    for piece in pieces:
        total.update(piece)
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
        with open(path, "rb") as data:
            return hashlib.file_digest(data, "sha256").hexdigest()

    return remembered(path, folder, "sha256", measure)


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
    total = hashlib.sha256()
    for folder, children, names in os.walk(os.path.dirname(os.path.dirname(__file__))):
        children[:] = sorted(child for child in children if child != "__pycache__")
        for name in sorted(names):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                total.update(file.read())
    return total.hexdigest()
