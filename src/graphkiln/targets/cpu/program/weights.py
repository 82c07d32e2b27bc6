"""Lays a program's constants end to end, in memory or in a file, packing each only when its turn comes."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from graphkiln.ir import Array
from graphkiln.runtime.digests import weights_hash
from graphkiln.runtime.spool import Spool
from graphkiln.schedule.expressions import Buffer
from graphkiln.support.arrays import pieces_of
from graphkiln.targets.cpu.program.frame import ALIGNMENT

_CHUNK_BYTES = 2 << 20  # a file that is written in whole huge pages can be mapped in them


def gather_weights(offsets: Iterable[tuple[Buffer, int]], size: int) -> Array:
    """All constants in one block, in the order that kernels use them."""
    memory = mmap.mmap(-1, size + ALIGNMENT, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(memory, np.uint8)
    for offset, piece in _placed_pieces(offsets):
        block[offset : offset + piece.size] = piece
    return block


def spool_weights(offsets: Iterable[tuple[Buffer, int]], size: int, spool: Spool) -> tuple[Array, str] | None:
    """The same block as mapped from the spool, and its digest. None if the disk cannot take it."""
    total = weights_hash()

    def hashed() -> Iterator[memoryview]:
        for chunk in _chunks(_placed_pieces(offsets), size + ALIGNMENT):
            total.update(chunk)
            yield chunk

    block = spool.hold(hashed(), size + ALIGNMENT)
    return None if block is None else (block, total.hexdigest())


def _placed_pieces(offsets: Iterable[tuple[Buffer, int]]) -> Iterator[tuple[int, Array]]:
    for buffer, offset in offsets:
        assert buffer.contents is not None
        for piece in pieces_of(buffer.contents):
            yield offset, piece
            offset += piece.size


def _chunks(pieces: Iterable[tuple[int, Array]], size: int) -> Iterator[memoryview]:
    """The block from start to end, with zeros between the pieces. Each chunk overwrites the last."""
    chunk, done = np.empty(min(size, _CHUNK_BYTES), np.uint8), 0

    def append(piece: Array) -> Iterator[memoryview]:
        nonlocal done
        while piece.size:
            room = chunk[done % chunk.size :][: piece.size]
            room[:], piece = piece[: room.size], piece[room.size :]
            done += room.size
            if done % chunk.size == 0 or done == size:
                yield chunk[: (done - 1) % chunk.size + 1].data

    for offset, piece in pieces:
        yield from append(np.zeros(offset - done, np.uint8))
        yield from append(piece)
    yield from append(np.zeros(size - done, np.uint8))
