"""Finds the constants that earlier code for the same model has packed, so that a variant can share them."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from graphkiln.ir import Array
from graphkiln.runtime.artifact import Artifact
from graphkiln.support.arrays import Deferred, pieces_of

LEAST_BORROWED_BYTES = 4096  # less is not worth depending on another file for
_HEAD_BYTES = 256  # tell most constants apart before all their bytes are compared


class Borrower:
    def __init__(self, lender: Artifact) -> None:
        self._weights = lender.weights
        self._offsets: dict[int, list[int]] = defaultdict(list)
        for offset, size in lender.constants:
            self._offsets[size].append(offset)

    def find(self, contents: Array | Deferred) -> int | None:
        """The offset of the same bytes among the lender's weights."""
        offsets, done = self._offsets.get(contents.nbytes, []), 0
        for piece in pieces_of(contents) if offsets else ():
            if not (offsets := [offset for offset in offsets if self._holds(offset + done, piece)]):
                break
            done += piece.size
        return offsets[0] if offsets else None

    def _holds(self, offset: int, piece: Array) -> bool:
        held = self._weights[offset : offset + piece.size]
        return held[:_HEAD_BYTES].data == piece[:_HEAD_BYTES].data and np.array_equal(held, piece)
