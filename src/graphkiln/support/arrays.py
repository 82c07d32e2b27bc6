"""Large arrays, a piece at a time, so that no whole copy of one has to be in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

PIECE_BYTES = 1 << 19  # stays in a core's own cache


@dataclass(frozen=True, eq=False)
class Deferred:
    """An array that is computed from `source` whenever it is read. Equal methods give equal results."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    parts: Callable[[], Iterator[Array]]  # whose elements, end to end, are its own in row-major order
    source: Array
    method: Hashable

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.concatenate([part.ravel() for part in self.parts()], dtype=dtype).reshape(self.shape)


def pieces_of(array: Array | Deferred) -> Iterator[Array]:
    """Its bytes in row-major order, as flat arrays. Only a view with gaps is copied, a piece at a time."""
    if isinstance(array, Deferred):
        for part in array.parts():
            yield from pieces_of(part)
        return
    if array.flags.c_contiguous or array.nbytes <= PIECE_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return
    rows = PIECE_BYTES // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        yield from pieces_of(array[start : start + rows] if rows else array[start])
