"""Reads a large array's bytes without making a copy of all of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

PIECE_BYTES = 1 << 19  # stays in a core's own cache


def pieces_of(array: Array) -> Iterator[Array]:
    """Its bytes in row-major order, as flat arrays. Only a view with gaps is copied, a piece at a time."""
    if array.flags.c_contiguous or array.nbytes <= PIECE_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return
    rows = PIECE_BYTES // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        yield from pieces_of(array[start : start + rows] if rows else array[start])
