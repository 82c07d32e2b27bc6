"""Where a program keeps things: the words of its frame, and the bytes of its weights."""

from __future__ import annotations

from collections.abc import Container, Hashable

import numpy as np

from graphkiln.ir import Array, Dim
from graphkiln.runtime.abi import Block
from graphkiln.runtime.artifact import Artifact
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.storage import Storage
from graphkiln.support.arrays import Deferred
from graphkiln.targets.cpu.program.borrowing import LEAST_BORROWED_BYTES, Borrower

ALIGNMENT = 64
_SAMPLED_ELEMENTS = 61  # that tell most constants apart before all their bytes are compared

# The first words of every frame. Word 0 is always zero.
ZERO, WEIGHTS, BORROWED, SCRATCH, ARENA = range(5)
FIRST_SLOT = ARENA + Block.WORDS  # the addresses of the arena's slots follow, one to a word


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Frame:
    """Numbers the words that hold sizes and addresses."""

    def __init__(
        self, storage: Storage, movable: Container[Buffer] = (), lender: Artifact | None = None
    ) -> None:
        """A `movable` buffer is not always in its block, so its address has a word of its own."""
        self.length = FIRST_SLOT
        self.planned = [(self._take(1), slot) for slot in storage.planned]
        self.blocks = [ARENA, *(self._take(Block.WORDS) for _ in storage.growing)]
        self.growing = {
            x: word for word, slot in zip(self.blocks[1:], storage.growing, strict=True) for x in slot
        }
        self._words: dict[Hashable, int] = {x: word for word, slot in self.planned for x in slot}
        self._words.update((x, word) for x, word in self.growing.items() if x not in movable)
        self.weight_offsets: dict[Buffer, int] = {}
        self.weight_bytes = 0
        self.borrowed_offsets: dict[Buffer, int] = {}
        self._borrower = lender and Borrower(lender)
        self._originals: dict[Buffer, Buffer] = {}
        self._by_sample: dict[Hashable, Buffer] = {}

    def word(self, key: Dim | Buffer) -> int:
        if key not in self._words:
            self._words[key] = self._take(1)
        return self._words[key]

    def place(self, buffer: Buffer | None) -> tuple[int, int]:
        """A word, and a constant to add to it, that give the buffer's address."""
        if buffer is None or buffer.contents is None:
            return ZERO if buffer is None else self.word(buffer), 0
        if buffer not in self._originals:
            self._originals[buffer] = self._first_like(buffer)
            if self._originals[buffer] is buffer:
                self._add_constant(buffer, buffer.contents)
        if (original := self._originals[buffer]) in self.borrowed_offsets:
            return BORROWED, self.borrowed_offsets[original]
        return WEIGHTS, self.weight_offsets[original]

    def _add_constant(self, buffer: Buffer, contents: Array | Deferred) -> None:
        if self._borrower and (offset := self._borrower.find(contents)) is not None:
            self.borrowed_offsets[buffer] = offset
        else:
            self.weight_offsets[buffer] = self.weight_bytes
            self.weight_bytes += aligned(contents.nbytes)

    def lendable_constants(self) -> list[tuple[int, int]]:
        """The offset and size of each."""
        spans = ((at, x.contents.nbytes) for x, at in self.weight_offsets.items() if x.contents is not None)
        return [(offset, size) for offset, size in spans if size >= LEAST_BORROWED_BYTES]

    def _first_like(self, buffer: Buffer) -> Buffer:
        """Equal constants are kept once, such as the weights that both branches of an If have packed."""
        method, bits = _origin(buffer)
        sample = bits.flat[:: bits.size // _SAMPLED_ELEMENTS + 1].tobytes()
        first = self._by_sample.setdefault((method, bits.dtype, bits.shape, sample), buffer)
        return first if first is buffer or np.array_equal(_origin(first)[1], bits) else buffer

    def _take(self, count: int) -> int:
        self.length += count
        return self.length - count


def _origin(constant: Buffer) -> tuple[Hashable, Array]:
    """How it is made, and from what bits."""
    contents = constant.contents
    assert contents is not None
    method, source = (
        (contents.method, contents.source) if isinstance(contents, Deferred) else (None, contents)
    )
    return method and (method, source.dtype), source.view(f"u{source.itemsize}")
