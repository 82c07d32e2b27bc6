"""The forms of GroupQueryAttention's cache: whole or a window, and of floats or of quantised codes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.quantisation import from_steps
from graphkiln.frontends.onnx.sizes import one_size, settled
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.cache import AppendRows
from graphkiln.ops.lowerings.codes import unpacked
from graphkiln.ops.lowerings.operands import pad_axis, require_within

Granularity: TypeAlias = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]

_NIBBLE_ZERO = 8  # two codes of 4 bits share a byte, each counted from -8


@dataclass(frozen=True)
class Coding:
    """How rows of floats are stored. With no scale, they are stored as they are."""

    dtype: DType
    scale: Value | None = None
    is_packed: bool = False

    @staticmethod
    def of(
        g: Builder, new: Value, past: Value | None, scale: Value | None, granularity: Granularity, bits: int
    ) -> Coding:
        if granularity == "NONE":
            return Coding(new.dtype)
        if scale is None or not bits:
            raise ModelError("a quantised cache needs kv_cache_bit_width, k_scale and v_scale")
        dtypes = [DType.UINT8] if bits == 4 else [DType.INT8, DType.FLOAT8_E4M3FN]
        if past is not None and past.dtype not in dtypes:
            raise ModelError(f"a cache of {bits} bits must be {dtypes[0]}, not {past.dtype}")
        shape = (1, 1, 1) if granularity == "PER_TENSOR" else (new.shape[1], 1, new.shape[3])
        scale = g.cast(g.reshape(scale, shape), new.dtype.wide)
        return Coding(dtypes[0] if past is None else past.dtype, scale, bits == 4)

    def encoded(self, g: Builder, x: Value) -> Value:
        if self.scale is None:
            return x
        steps = g.widen(x) * g.where(g.apply("eq", self.scale, 0), 1, 1 / self.scale)
        if not self.is_packed:
            return from_steps(g, steps, None, self.dtype)
        codes = g.clip(g.apply("round", steps) + _NIBBLE_ZERO, 0, 15)
        codes = pad_axis(g, codes, 3, 0, x.shape[3] % 2)
        return g.cast(codes[..., ::2] + codes[..., 1::2] * 16, self.dtype)

    def decoded(self, g: Builder, stored: Value, like: Value) -> Value:
        if self.scale is None:
            return stored
        if self.is_packed:
            steps = g.cast(unpacked(g, stored, 4, like.shape[3]), self.scale.dtype) - _NIBBLE_ZERO
        else:
            steps = g.cast(stored, self.scale.dtype)
        return g.cast(steps * self.scale, like.dtype)


@dataclass(frozen=True)
class Step:
    """Where a step's rows go. Each value is a vector with an element for each sequence of the batch."""

    held: Value  # the rows of the past that count
    added: Value  # the new rows that follow them
    capacity: Dim  # of the present
    first_position: Value | None = None  # of row 0, if a window has moved past the start of the sequence
    evicted: Value | None = None  # the leading rows that attention reads, but that the present drops

    @staticmethod
    def whole(g: Builder, before: Value, added: Value, past_rows: Dim, total: Dim) -> Step:
        require_within(g, before, 0, past_rows, "the number of past keys that seqlens_k implies")
        return Step(before, added, settled(g, dims.maximum(total, past_rows)))

    @staticmethod
    def windowed(g: Builder, before: Value, added: Value, capacity: Dim, window: int) -> Step:
        if window < 1:
            raise ModelError("sliding_window_cache needs a positive local_window_size")
        g.require(window, "<=", capacity, "a cache of {} rows cannot hold a window of {}", capacity, window)
        at_once = capacity - window + 1  # a full cache drops all that the window has passed

        def dropped(tokens: Value) -> Value:
            return (g.apply("max", tokens - capacity, 0) + (at_once - 1)) / at_once * at_once

        first = dropped(before)
        return Step(before - first, added, capacity, first, dropped(before + added) - first)

    def in_rows(self, positions: Value) -> Value:
        """From positions in each sequence."""
        return positions if self.first_position is None else positions - self.first_position

    def apply(self, g: Builder, past: Value | None, new: Value, keys: Dim) -> tuple[Value, Value]:
        """The `keys` rows that attention reads, and the present."""
        batch, heads, count, features = new.shape
        past = g.narrow(new, 2, 0, 0) if past is None else past
        shape = batch, heads, past.shape[2], features
        past = g.with_shape(past, shape, "the sizes of the past and the new keys")
        if self.evicted is None:
            room = past.shape[2] if count == 0 else self.capacity
            g.require(keys, "<=", room, "seqlens_k implies {} keys, but there is room for {}", keys, room)
            present = g.emit(AppendRows(self.capacity), past, new, self.held, self.added)
            return g.narrow(past if count == 0 else present, 2, 0, keys), present
        # Early queries of a long step need rows that are gone by its end, so attention has a longer cache.
        staged = g.emit(AppendRows(self.capacity + count + 1), past, new, self.held, self.added)
        row = g.apply("min", g.iota(self.capacity) + self.evicted[:, None, None], self.capacity + count)
        sequence, head = (g.positions((batch, heads, 1), axis) for axis in (0, 1))
        return g.narrow(staged, 2, 0, keys), g.gather(staged, 0, sequence, head, row)


def longest(g: Builder, lengths: Value) -> Dim:
    """0 for an empty batch."""
    return settled(g, dims.maximum(one_size(g, g.reduce("max", lengths, [0])), 0))
