"""Checks and conversions that many importers apply to their inputs and attributes."""

from __future__ import annotations

from typing import TypeGuard

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, DType, Shape, Value
from graphkiln.ops import Builder


def require_rank(x: Value, rank: int, what: str = "the input") -> Shape:
    if x.rank != rank:
        raise ModelError(f"{what} must have rank {rank}, but is {x.type}")
    return x.shape


def spatial_shape(x: Value) -> Shape:
    if x.rank < 3:
        raise ModelError(f"expected batch, channel and spatial axes, but the input is {x.type}")
    return x.shape[2:]


def is_given(x: Value | None) -> TypeGuard[Value]:
    """Exporters stand an empty tensor in for some optional inputs."""
    return x is not None and x.tensor.size != 0


def along_channels(g: Builder, x: Value, rank: int, axis: int = 1) -> Value:
    """`x` with axes of size 1 added, so that its first one meets `axis` of a tensor of `rank`."""
    return g.reshape(x, x.shape + (1,) * (rank - axis - x.rank))


def per_channel(g: Builder, vector: Value, x: Value, what: str) -> Value:
    """A vector with an element for each channel of `x`, ready for arithmetic with it."""
    vector = g.with_shape(vector, x.shape[1:2], f"the sizes of {what} and the channels")
    return along_channels(g, g.cast(vector, x.dtype), x.rank)


def broadcast_into(g: Builder, x: Value, shape: Shape) -> Value:
    """`x`, checked to broadcast to `shape` without enlarging it. Its axes of size 1 stay so."""
    own = (1,) * (len(shape) - x.rank) + x.shape
    if len(own) > len(shape):
        raise ModelError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    return g.broadcast(x, [1 if have == 1 else want for have, want in zip(own, shape, strict=True)])


def as_float(g: Builder, x: Value) -> Value:
    """`x` in a type fit for a formula of several steps."""
    return g.widen(x) if x.dtype.is_float else g.cast(x, DType.FLOAT64)


def require_within(g: Builder, x: Value, low: int, high: Dim, what: str) -> None:
    """Stop the run unless every element of an integer tensor is from `low` to `high`."""
    x, axes = g.cast(x, DType.INT64), range(x.rank)
    (least,), (most,) = (g.sizes_in(g.reduce(combine, x, axes)) for combine in ("min", "max"))
    message = what + " is {}, but must be from {} to {}"
    g.require(low, "<=", least, message, least, low, high)
    g.require(most, "<=", high, message, most, low, high)
