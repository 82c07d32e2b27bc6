"""Memory for outputs that are huge, or grow from run to run. Each fresh page would cost a fault."""

from __future__ import annotations

import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

_KEPT_BLOCKS = 2  # a caller holds one result while the next is computed
_MOST_WASTE = 2  # the ratio of a block's size to that of an output that may use it


class Lender:
    """Lends memory to one output, and takes it back once the caller has dropped every view of it."""

    def __init__(self) -> None:
        self._free: deque[memoryview] = deque(maxlen=_KEPT_BLOCKS)

    def __call__(self, size: int) -> Array | None:
        """None if there is no memory."""
        try:
            block = self._take(size)
        except (MemoryError, ValueError):
            return None
        loan = np.frombuffer(block, np.uint8)
        weakref.finalize(loan, self._free.append, block)
        return loan

    def release_memory(self) -> None:
        self._free.clear()

    def _take(self, size: int) -> memoryview:
        with suppress(IndexError):
            while True:
                if size <= len(block := self._free.pop()) <= size * _MOST_WASTE:
                    return block
        return np.empty(size + size // 4, np.uint8).data  # the next runs' outputs will be longer


def reserved(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An array that takes up memory only where it is written."""
    memory = mmap.mmap(-1, max(math.prod(shape) * dtype.itemsize, 1), access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(shape, dtype, memory)
