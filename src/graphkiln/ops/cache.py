"""The keys or values that a decoder keeps from one step to the next."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, TensorType, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.shape_rules import common_dtype, with_item


@dataclass(frozen=True)
class AppendRows(Composite):
    """`AppendRows(past, new, held, added)`, over `[batch, heads, rows, features]`, gives `capacity` rows.

    Sequence `b` keeps its first `held[b]` rows of `past`. Its first `added[b]` rows of `new` follow, and then
    zeros. `capacity` is at least the length of `past`. So this is a Concat where the past is full, and an
    update of a few rows where it has room. With `keeps_rest`, the past's later rows stay in place of zeros.
    """

    capacity: Dim
    keeps_rest: bool = False

    axis = 2  # of the rows

    def infer(self, past: TensorType, new: TensorType, held: TensorType, added: TensorType) -> TensorType:
        shape = with_item(past.shape, 2, self.capacity)
        if with_item(new.shape, 2, self.capacity) != shape or not held.shape == added.shape == shape[:1]:
            raise ModelError(f"cannot append {new} to {past} at {held}")
        return TensorType(common_dtype(past, new), shape)

    def decompose(self, g: Builder, past: Value, new: Value, held: Value, added: Value) -> Value:
        (batch, heads, count, features), length = new.shape, past.shape[2]
        source = g.concat([new, g.full((batch, heads, 1, features), 0, new.dtype)], 2)
        sequence, head = (g.positions((batch, heads, 1), axis) for axis in (0, 1))
        held, added = held[:, None, None], added[:, None, None]

        def after_held(first: Dim, rows: Dim) -> Value:
            row = g.iota(rows) + first - held
            return g.gather(source, 0, sequence, head, g.where((row >= 0) & (row < added), row, count))

        is_old = g.iota(length) < held
        if self.keeps_rest:
            is_old |= g.iota(length) >= held + added
        within = g.where(is_old[..., None], past, after_held(0, length))
        return g.concat([within, after_held(length, self.capacity - length)], 2)
