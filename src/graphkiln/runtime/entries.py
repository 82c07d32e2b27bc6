"""Compiled code as a file: blocks of weights, machine code, a description, and a footer that locates them.

The weights come first, the largest block at the very start, so that it is aligned for huge pages. They are
mapped and never read in, and so processes share them. All that follows them is checked on every reading, so
damaged code never runs.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
import zlib
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np

from graphkiln.runtime import system
from graphkiln.runtime.artifact import Artifact, Growing, KernelInfo, Message
from graphkiln.runtime.digests import weights_digest
from graphkiln.runtime.image import Image
from graphkiln.signature import Spec

_FOOTER = struct.Struct("<2QI")  # the sizes of the weights and the code; a checksum of all but the weights
_CHECKSUM_BYTES = 4
_EPOCH = 10**9  # stamps are times from 2001 to 2004


class Entry(NamedTuple):
    usual: Artifact | None  # None if there is no code until a run's inputs are seen
    inputs: dict[str, Spec]  # as declared, with those that only a variant takes
    outputs: dict[str, Spec]
    variants: tuple[Artifact, ...] = ()  # each comes after the one that it borrows weights from

    @classmethod
    def of(cls, artifact: Artifact) -> Entry:
        return cls(artifact, artifact.inputs, artifact.outputs)

    @property
    def artifacts(self) -> tuple[Artifact, ...]:
        return (self.usual, *self.variants) if self.usual else self.variants

    @property
    def weight_bytes(self) -> int:
        return sum(artifact.weights.size for artifact in self.artifacts)


def write_entry(file: IO[bytes], entry: Entry) -> None:
    for block in _blocks(entry):
        file.write(block.weights.data)
    write_after_weights(file, entry)


def write_after_weights(file: IO[bytes], entry: Entry) -> None:
    spans, weight_bytes, code = {}, 0, bytearray()
    for block in _blocks(entry):
        spans[block.weights_digest] = weight_bytes, block.weights.size
        weight_bytes += block.weights.size

    def placed(image: Image) -> list[object]:
        code.extend(image.code)
        return [len(code) - len(image.code), len(image.code), image.exports, image.imports]

    def described(artifact: Artifact) -> dict[str, object]:
        return artifact._asdict() | {
            "program": placed(artifact.program),
            "support": placed(artifact.support),
            "weights": spans[artifact.weights_digest],
            "lender": artifact.lender and artifact.lender.weights_digest,
        }

    description = [bool(entry.usual), entry.inputs, entry.outputs, [*map(described, entry.artifacts)]]
    footer = _FOOTER.pack(weight_bytes, len(code), 0)
    rest = b"".join([code, json.dumps(description).encode(), footer[:-_CHECKSUM_BYTES]])
    file.write(rest + zlib.crc32(rest).to_bytes(_CHECKSUM_BYTES, "little"))


def _blocks(entry: Entry) -> list[Artifact]:
    """An artifact for each different block of weights, in the order that they are stored."""
    different = {artifact.weights_digest: artifact for artifact in entry.artifacts}
    return sorted(different.values(), key=lambda artifact: -artifact.weights.size)


def stamp(path: str) -> None:
    """Set the modification time from the file's footer. Any later write then shows, with nothing read."""
    with open(path, "rb") as file:
        file.seek(-_FOOTER.size, os.SEEK_END)
        os.utime(path, (os.stat(path).st_atime, _stamp_for(file.read())))


def read_entry(path: str, lenders: Iterable[Artifact] = ()) -> Entry:
    """Raises `ValueError` if the file is damaged."""
    with system.open_to_map(path) as file:
        status, memory = os.fstat(file.fileno()), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    is_stamped = status.st_mtime == _stamp_for(memory[-_FOOTER.size :])
    return parse_entry(memoryview(memory), lenders, check_weights=not is_stamped)


def parse_entry(memory: memoryview, lenders: Iterable[Artifact] = (), *, check_weights: bool) -> Entry:
    """Raises `ValueError` if it is damaged, or borrows weights that neither it nor `lenders` have."""
    if len(memory) < _FOOTER.size:
        raise ValueError("the code is cut short")
    weight_bytes, code_bytes, checksum = _FOOTER.unpack(memory[-_FOOTER.size :])
    rest = bytes(memory[weight_bytes : -_FOOTER.size])
    if not rest or zlib.crc32(memory[weight_bytes:-_CHECKSUM_BYTES]) != checksum:
        raise ValueError("the code is damaged")
    has_usual, inputs, outputs, descriptions = json.loads(rest[code_bytes:])
    artifacts, known = [], {lender.weights_digest: lender for lender in lenders}
    for fields in descriptions:
        artifacts.append(artifact := _artifact(fields, memory, rest, known))
        known.setdefault(artifact.weights_digest, artifact)
        if check_weights and weights_digest(artifact.weights.data) != artifact.weights_digest:
            raise ValueError("the weights are damaged")
    usual = artifacts.pop(0) if has_usual else None
    return Entry(usual, _specs(inputs), _specs(outputs), tuple(artifacts))


def _artifact(
    fields: dict[str, Any], memory: memoryview, code: bytes, known: dict[str, Artifact]
) -> Artifact:
    def image(start: int, size: int, exports: dict[str, int], imports: dict[str, int]) -> Image:
        return Image(code[start : start + size], exports, imports)

    if fields["lender"] and fields["lender"] not in known:
        raise ValueError("the weights that it borrows are missing")
    start, size = fields["weights"]
    return Artifact(**fields)._replace(
        program=image(*fields["program"]),
        support=image(*fields["support"]),
        weights=np.frombuffer(memory, np.uint8, size, start),
        lender=known.get(fields["lender"]),
        inputs=_specs(fields["inputs"]),
        outputs=_specs(fields["outputs"]),
        messages=[Message(*message) for message in fields["messages"]],
        kernels=[KernelInfo(kind, tuple(nodes), *rest) for kind, nodes, *rest in fields["kernels"]],
        growths=[Growing(*growth) for growth in fields["growths"]],
    )


def _stamp_for(footer: bytes) -> int:
    return _EPOCH + zlib.crc32(footer) % (_EPOCH // 20) * 2  # some file systems keep only even seconds


def _specs(stored: dict[str, list[Any]]) -> dict[str, Spec]:
    specs = {name: Spec(*fields) for name, fields in stored.items()}
    return {name: x if x.shape is None else x._replace(shape=tuple(x.shape)) for name, x in specs.items()}
