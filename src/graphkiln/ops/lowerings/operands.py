"""Checks, conversions and small views that many lowerings and importers apply to their operands."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeGuard

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, DType, Operand, Shape, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.shape_rules import normal_axis, with_item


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


def zero(g: Builder, dtype: DType) -> Value:
    return g.constant("" if dtype is DType.STRING else 0, dtype)


def require_positive(**attributes: float) -> None:
    for name, value in attributes.items():
        if value <= 0:
            raise ModelError(f"{name} is {value}, but must be positive")


def distinct_axes(axes: Iterable[int], rank: int) -> list[int]:
    """Counted from the front, and in the order given."""
    normal = [normal_axis(axis, rank) for axis in axes]
    if len(set(normal)) < len(normal):
        raise ModelError(f"axes {normal} repeat an axis")
    return normal


def flipped(g: Builder, x: Value, axis: int) -> Value:
    return g.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def pad_axis(g: Builder, x: Value, axis: int, before: Dim, after: Dim, fill: Operand = 0) -> Value:
    """A negative amount crops."""
    axis, none = normal_axis(axis, x.rank), (0,) * x.rank
    return g.pad(x, with_item(none, axis, before), with_item(none, axis, after), fill)


def scaled(g: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else g.cast(as_float(g, x) * factor, x.dtype)


def transposed(g: Builder, x: Value, wanted: int = 1) -> Value:
    """With the last two axes swapped, if that is wanted and there are two."""
    return g.move_axis(x, -1, -2) if wanted and x.rank > 1 else x


def group_size(g: Builder, channels: Dim, groups: int) -> Dim:
    g.require(channels % groups, "==", 0, "{} channels do not divide into {} groups", channels, groups)
    return channels // groups


def is_constant(x: Value, number: float) -> bool:
    return x.data is not None and x.data.item() == number
