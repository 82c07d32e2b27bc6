"""One compiled program as a file: its weights, its code, a description, and a footer that locates them.

The weights come first, so that they are aligned for huge pages. They are mapped and never read in, and so
processes share them. All that follows them is checked on every reading, so damaged code never runs.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
import zlib
from typing import IO, Any, NamedTuple

import numpy as np

from graphkiln.runtime import system
from graphkiln.runtime.artifact import Artifact, Growing, KernelInfo, Message
from graphkiln.runtime.image import Image
from graphkiln.signature import Spec

_FOOTER = struct.Struct("<3Q2I")  # the sizes of the first three parts; checksums of the weights and the rest
_CHECKSUM_BYTES = 4
_EPOCH = 10**9  # stamps are times from 2001 to 2004


class Entry(NamedTuple):
    artifact: Artifact
    declared_inputs: dict[str, Spec]  # with those that only a variant takes


def write_entry(file: IO[bytes], entry: Entry) -> None:
    artifact = entry.artifact
    images = {name: getattr(artifact, name)._replace(code=None) for name in ("program", "support")}
    description = artifact._asdict() | images | {"weights": None, "declared": entry.declared_inputs}
    program, support, weights = artifact.program.code, artifact.support.code, artifact.weights
    footer = _FOOTER.pack(weights.size, len(program), len(support), zlib.crc32(weights.data), 0)
    rest = b"".join([program, support, json.dumps(description).encode(), footer[:-_CHECKSUM_BYTES]])
    file.write(weights.data)
    file.write(rest + zlib.crc32(rest).to_bytes(_CHECKSUM_BYTES, "little"))


def stamp(path: str) -> None:
    """Set the modification time from the file's footer. Any later write then shows, with nothing read."""
    with open(path, "rb") as file:
        file.seek(-_FOOTER.size, os.SEEK_END)
        os.utime(path, (os.stat(path).st_atime, _stamp_for(file.read())))


def read_entry(path: str) -> Entry:
    """Raises `ValueError` if the file is damaged."""
    with system.open_to_map(path) as file:
        status, memory = os.fstat(file.fileno()), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    is_stamped = status.st_mtime == _stamp_for(memory[-_FOOTER.size :])
    return parse_entry(memoryview(memory), check_weights=not is_stamped)


def parse_entry(memory: memoryview, *, check_weights: bool) -> Entry:
    """Raises `ValueError` if it is damaged."""
    if len(memory) < _FOOTER.size:
        raise ValueError("the code is cut short")
    weight_bytes, program_bytes, support_bytes, weights_sum, checksum = _FOOTER.unpack(
        memory[-_FOOTER.size :]
    )
    rest = bytes(memory[weight_bytes : -_FOOTER.size])
    if not rest or zlib.crc32(memory[weight_bytes:-_CHECKSUM_BYTES]) != checksum:
        raise ValueError("the code is damaged")
    weights = np.frombuffer(memory, np.uint8, weight_bytes)
    if check_weights and zlib.crc32(weights.data) != weights_sum:
        raise ValueError("the weights are damaged")
    fields = json.loads(rest[program_bytes + support_bytes :])
    artifact = Artifact(
        program=Image(rest[:program_bytes], *fields["program"][1:]),
        support=Image(rest[program_bytes:][:support_bytes], *fields["support"][1:]),
        weights=weights,
        inputs=_specs(fields["inputs"]),
        outputs=_specs(fields["outputs"]),
        late_outputs=fields["late_outputs"],
        context_words=fields["context_words"],
        messages=[Message(*message) for message in fields["messages"]],
        kernels=[KernelInfo(kind, tuple(nodes), *rest) for kind, nodes, *rest in fields["kernels"]],
        growths=[Growing(*growth) for growth in fields["growths"]],
    )
    return Entry(artifact, _specs(fields["declared"]))


def _stamp_for(footer: bytes) -> int:
    return _EPOCH + zlib.crc32(footer) % (_EPOCH // 20) * 2  # some file systems keep only even seconds


def _specs(stored: dict[str, list[Any]]) -> dict[str, Spec]:
    specs = {name: Spec(*fields) for name, fields in stored.items()}
    return {name: x if x.shape is None else x._replace(shape=tuple(x.shape)) for name, x in specs.items()}
