"""What the microkernels share that scale their operands before they multiply.

They cut the depth into blocks, and bring each block of a row or a column to a standard norm. Their rounding
then follows the norms of the row and the column, and not each product's own size. That is as good for
trained weights, but not for every matrix.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphkiln.ir import Array, DType
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.isa.microkernel import Microkernel

F32 = DType.FLOAT32
SAFE_ENERGY = 2.0**100  # a sum of squares between this and its inverse has neither overflowed nor vanished
TINY_SCALE = 1e-30  # its inverse is finite
_SAMPLED_COLUMNS = 64  # enough to judge a matrix by, at a small share of the time to pack it


@dataclass(frozen=True, kw_only=True)
class ScaledBlocks(Microkernel):
    """A step is one block. `convert_step` writes a row's block with its scale in front."""

    block: int
    converts_rows = True

    @property
    def elements(self) -> int:
        return self.block

    def vectors_of(self, source: Pointer, count: int) -> Iterator[tuple[Int, Val]]:
        """A loop over a block, in which the elements past `count` are zeros."""
        f = source.f
        for index in f.range(0, self.block, self.lanes):
            lanes = Lanes(self.lanes) if count == self.block else f.first_lanes(count - index, self.lanes)
            yield index, (source + index).load(lanes)

    def blocks_of(self, matrix: Array) -> Array:
        """`[..., depth, columns]` as `[..., steps, block, columns]`, padded to whole steps and panels."""
        *batch, depth, columns = matrix.shape
        missing = [*((0, 0) for _ in batch), (0, -depth % self.block), (0, -columns % self.width)]
        whole = np.pad(matrix, missing) if np.any(missing) else matrix
        return whole.astype(np.float32, copy=False).reshape(*batch, -1, self.block, whole.shape[-1])


def even_block(depth: int, longest: int, multiple: int) -> int:
    steps = -(-depth // longest)
    return -(-depth // (steps * multiple)) * multiple


def column_norms(blocks: Array) -> Array:
    return np.sqrt(np.einsum("...dc,...dc->...c", blocks, blocks))[..., None, :]


def row_shares(weights: Array) -> Array:
    """How much each position in depth counts, if the mean is 1, and columns of any size count alike."""
    flat = np.moveaxis(weights.astype(np.float32, copy=False), -2, 0)
    squares = np.square(flat).reshape(len(flat), -1, flat.shape[-1])
    energies = squares.sum(1) @ (1 / np.maximum(squares.sum((0, 1)), 1e-36))
    return np.sqrt(energies / energies.mean())


def suit_scaling(weights: Array) -> bool:
    """Whether these are like trained weights, rather than a selection or a count, which must stay exact."""
    largest = max(float(weights.max(initial=0)), -float(weights.min(initial=0)))
    if not 1e-12 < largest < 1e12:  # so that squares stay in range; NaN fails too
        return False
    sample = _sample(weights)
    return not np.array_equal(sample, np.round(sample)) and int(np.count_nonzero(sample)) >= sample.size / 2


def is_uneven(weights: Array, ratio: float) -> bool:
    """A row of tiny weights may meet a huge input, which would then set the rounding for all the others."""
    return bool(row_shares(_sample(weights)).min() * ratio < 1)


def _sample(weights: Array) -> Array:
    return weights[..., :: -(-weights.shape[-1] // _SAMPLED_COLUMNS)].astype(np.float32)
