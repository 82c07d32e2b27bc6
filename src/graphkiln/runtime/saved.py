"""The `.kiln` file: a header, the source's files, the compiled code if there is any, and a JSON manifest.

Every release reads the header, the manifest and the source. The code is a cache entry, and only the build
that wrote it looks inside. docs/deployment.md specifies the format.
"""

from __future__ import annotations

import json
import mmap
import os
import stat
import struct
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.runtime import system
from graphkiln.runtime.cache import cache_folder
from graphkiln.runtime.digests import own_code_digest, remembered
from graphkiln.runtime.entries import Entry, parse_entry, write_entry
from graphkiln.runtime.processor import can_run
from graphkiln.support.files import unreadable

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 1

_HEADER = struct.Struct("<8sIIQQ")  # magic, version, CRC-32 of the rest, the manifest's offset and size
_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20


class Bundle(NamedTuple):
    """A program's source: which frontend reads it, with what arguments, and from what files."""

    kind: str
    arguments: dict[str, Any]
    files: Mapping[str, bytes | memoryview]


def write_saved(
    file: IO[bytes], source: Bundle, options: dict[str, Any], entry: Entry | None, cpu: str
) -> None:
    """`file` is new, and open for reading too. `cpu` is what the entry was compiled for."""

    def pad(alignment: int) -> int:
        file.write(bytes(-file.tell() % alignment))
        return file.tell()

    file.write(bytes(_HEADER.size))
    files = {name: [pad(_CACHE_LINE), file.write(contents)] for name, contents in source.files.items()}
    code = None
    if entry:
        start = pad(_HUGE_PAGE if entry.weight_bytes >= _HUGE_PAGE else _CACHE_LINE)
        write_entry(file, entry)
        span = [start, file.tell() - start]
        code = {"build": own_code_digest(), "system": sys.platform, "cpu": cpu, "span": span}
    manifest = {"source": source._asdict() | {"files": files}, "options": options, "code": code}
    place = file.tell(), file.write(json.dumps(manifest).encode())
    header = _HEADER.pack(MAGIC, VERSION, _checksum(file), *place)
    file.seek(0)
    file.write(header)


class Saved:
    """The contents of a `.kiln` file. Reading them runs none of its code."""

    def __init__(self, memory: memoryview, name: str) -> None:
        self._memory, self.name = memory, name
        if memory[: len(MAGIC)] != MAGIC:
            raise ModelError(f"{name} is not a .kiln file; an ONNX model goes to graphkiln.compile")
        try:
            _, version, self.checksum, *place = _HEADER.unpack_from(memory)
            if version != VERSION:
                raise ModelError(
                    f"{name} has format version {version}: it is damaged, or needs a newer graphkiln"
                )
            manifest = json.loads(bytes(self._part(*place)))
            self.source = self._bundle(manifest["source"])
            self.options: dict[str, Any] = dict(manifest["options"])
            code = manifest["code"]
            self._code = code and self._part(*code["span"])
            self._built_by = code and (code["build"], code["system"])
            self.cpu: str | None = code and code["cpu"]
        except (struct.error, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise ModelError(f"{name} is cut short or damaged") from None

    @property
    def obstacle(self) -> str | None:
        """Why its code cannot run here, if it cannot."""
        if not self._code:
            return "it holds no machine code"
        if self._built_by != (own_code_digest(), sys.platform):
            return "it was compiled by another release of graphkiln, or on another system"
        if not can_run(self.cpu):
            return f"it was compiled for {self.cpu}, which this CPU cannot run"
        return None

    def entry(self) -> Entry:
        try:
            return parse_entry(self._code, check_weights=False)
        except ValueError as error:
            raise ModelError(f"cannot load {self.name}: {error}") from None

    def _bundle(self, source: dict[str, Any]) -> Bundle:
        files = {name: self._part(*span) for name, span in source["files"].items()}
        if sum(map(len, files.values())) > len(self._memory):
            raise ValueError("the files overlap")
        return Bundle(str(source["kind"]), dict(source["arguments"]), files)

    def _part(self, start: int, size: int) -> memoryview:
        if not 0 <= start <= start + size <= len(self._memory):
            raise ValueError("outside the file")
        return self._memory[start : start + size]


def open_saved(path: str) -> Saved:
    """The whole file is checked the first time that a machine opens it, and whenever it has changed."""
    folder = cache_folder()
    with suppress(OSError):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # to open a pipe could wait for ever
            raise ValueError("it is not a regular file")
        with system.open_to_map(path) as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b""
            saved = Saved(memoryview(memory), path)
            known = remembered(path, folder, "checksum", lambda: str(_checksum(file)))
            if known != str(saved.checksum) and _checksum(file) != saved.checksum:
                raise ModelError(f"{path} is damaged: its checksum is wrong")
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    return saved


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is complete."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise GraphkilnError(f"cannot write {path!r}: it is not a path")
    final = os.path.realpath(os.fsdecode(path))
    if os.path.exists(final) and not os.path.isfile(final):
        raise GraphkilnError(f"cannot write {path}: it is not a regular file")
    partial = os.path.join(os.path.dirname(final), f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        system.replace(partial, final)
    except OSError as error:
        raise GraphkilnError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.remove(partial)


def _checksum(file: IO[bytes]) -> int:
    file.seek(_HEADER.size)
    total = 0
    while block := file.read(1 << 20):
        total = zlib.crc32(block, total)
    return total
