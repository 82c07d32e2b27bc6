"""Where a program keeps things: the words of its frame, and the bytes of its weights."""

from __future__ import annotations

import mmap
from collections.abc import Hashable, Iterable
from contextlib import suppress

import numpy as np

from graphkiln.ir import Array, Dim, Symbol
from graphkiln.runtime.abi import Block
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.liveness import Storage

ALIGNMENT = 64

# The first words of every frame. Word 0 is always zero.
ZERO, WEIGHTS, SCRATCH, ARENA = range(4)
FIRST_SLOT = ARENA + Block.WORDS  # the addresses of the arena's slots follow, one to a word

THREADS = Symbol("threads", 1, 256)  # kernels may split their work by it, as long as no result changes


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Frame:
    """Numbers the words that hold sizes and addresses."""

    def __init__(self, storage: Storage) -> None:
        self.length = FIRST_SLOT
        self.planned = [(self._take(1), slot) for slot in storage.planned]
        self.blocks = [ARENA, *(self._take(Block.WORDS) for _ in storage.growing)]
        self.growing = {
            x: word for word, slot in zip(self.blocks[1:], storage.growing, strict=True) for x in slot
        }
        self._words: dict[Hashable, int] = {x: word for word, slot in self.planned for x in slot}
        self._words.update(self.growing.items())
        self.weight_offsets: dict[Buffer, int] = {}
        self.weight_bytes = 0

    def word(self, key: Dim | Buffer) -> int:
        if key not in self._words:
            self._words[key] = self._take(1)
        return self._words[key]

    def place(self, buffer: Buffer | None) -> tuple[int, int]:
        """A word, and a constant to add to it, that give the buffer's address."""
        if buffer is None or buffer.contents is None:
            return ZERO if buffer is None else self.word(buffer), 0
        if buffer not in self.weight_offsets:
            self.weight_offsets[buffer] = self.weight_bytes
            self.weight_bytes += aligned(buffer.contents.nbytes)
        return WEIGHTS, self.weight_offsets[buffer]

    def _take(self, count: int) -> int:
        self.length += count
        return self.length - count


def gather_weights(offsets: Iterable[tuple[Buffer, int]], size: int) -> Array:
    """All constants in one block, in the order that kernels use them."""
    memory = mmap.mmap(-1, size + ALIGNMENT, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(memory, np.uint8)
    for buffer, offset in offsets:
        contents = buffer.contents
        assert contents is not None
        block[offset : offset + contents.nbytes].view(contents.dtype).reshape(contents.shape)[...] = contents
    return block
