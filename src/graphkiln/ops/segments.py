"""Operators on ragged data: rows that are divided into segments, such as the tokens of many documents.

Segment `s` is the rows from `offsets[s]` up to `offsets[s + 1]`. Whoever builds the graph answers for the
offsets' ascending from 0 to the number of rows, and for the numbers of segments being in range.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, Dim, DType, Op, TensorType, Value
from graphkiln.ops.bits import BitOrder, UnpackBits
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.functions import FUNCTIONS
from graphkiln.ops.reductions import Combiner


def _segment_count(offsets: TensorType) -> Dim:
    if offsets.dtype is not DType.INT64 or offsets.rank != 1:
        raise ModelError(f"offsets are a vector of int64, not {offsets}")
    return offsets.shape[0] - 1


def _segment_of_each_row(offsets: Array) -> Array:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


@dataclass(frozen=True)
class Find(Op):
    """`Find(offsets, segments, *table, *keys)` looks up each key in its own segment of a table.

    The table and the keys each have a vector of int64 for each column. The result has, for each key, the
    first row of the segment that equals it in all columns, or else -1.
    """

    def infer(self, offsets: TensorType, segments: TensorType, *columns: TensorType) -> TensorType:
        _segment_count(offsets)
        table, keys = columns[: len(columns) // 2], columns[len(columns) // 2 :]
        if len(table) != len(keys) or len(set(table)) != 1 or set(keys) != {segments}:
            raise ModelError(f"cannot find keys of {list(map(str, keys))} in {list(map(str, table))}")
        return segments

    def evaluate(self, offsets: Array, segments: Array, *columns: Array) -> Array:
        table = np.stack([_segment_of_each_row(offsets), *columns[: len(columns) // 2]], 1)
        keys = np.stack([segments, *columns[len(columns) // 2 :]], 1)
        _, first, kinds = np.unique(np.vstack([table, keys]), True, True, axis=0)
        found = first[kinds.ravel()[len(table) :]]
        return np.where(found < len(table), found, -1)


@dataclass(frozen=True)
class SegmentSort(Op):
    """`SegmentSort(x, offsets)`: the positions that sort each segment of a vector. Stable, with NaN last."""

    def infer(self, x: TensorType, offsets: TensorType) -> TensorType:
        _segment_count(offsets)
        if x.rank != 1:
            raise ModelError(f"expected a vector, not {x}")
        return TensorType(DType.INT64, x.shape)

    def evaluate(self, x: Array, offsets: Array) -> Array:
        return np.lexsort([x, _segment_of_each_row(offsets)])


@dataclass(frozen=True)
class SegmentReduce(Op):
    """`SegmentReduce(x, offsets)` combines each segment along the first axis. An empty one gives zeros."""

    combine: Combiner

    def infer(self, x: TensorType, offsets: TensorType) -> TensorType:
        if x.dtype not in (DType.FLOAT32, DType.FLOAT64) or not x.rank:
            raise ModelError(f"expected rows of float32 or float64, not {x}")
        return TensorType(x.dtype, (_segment_count(offsets), *x.shape[1:]))

    def evaluate(self, x: Array, offsets: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combine].compute
        result, has_rows = np.zeros((len(offsets) - 1, *x.shape[1:])), np.diff(offsets) > 0
        result[has_rows] = ufunc.reduceat(x, offsets[:-1][has_rows], 0, np.float64)
        return result


@dataclass(frozen=True)
class SegmentBestProduct(Composite):
    """`(left, right, offsets)`: the extreme of `left @ right` over each segment of the rows, as in MaxSim.

    It stays whole so that a target need store neither the product nor the unpacked rows.
    """

    combine: Literal["max", "min"]
    bits: BitOrder | None = None  # if `left` has eight elements of 0 or 1 in each byte

    def infer(self, left: TensorType, right: TensorType, offsets: TensorType) -> TensorType:
        if (left.rank, right.rank) != (2, 2) or left.shape[1] * (8 if self.bits else 1) != right.shape[0]:
            raise ModelError(f"cannot multiply {left} by {right}")
        return TensorType(right.dtype, (_segment_count(offsets), right.shape[1]))

    def decompose(self, g: Builder, left: Value, right: Value, offsets: Value) -> Value:
        rows = g.emit(UnpackBits(self.bits), left) if self.bits else left
        return g.emit(SegmentReduce(self.combine), g.cast(rows, right.dtype) @ right, offsets)
