"""Normalisations. Each is computed in float32 at least, and rounded once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from graphkiln.frontends.onnx.operators.geometry import Geometry
from graphkiln.frontends.onnx.operators.pooling import pool
from graphkiln.frontends.onnx.operators.reductions import l1_norm, l2_norm
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import Dim, Value, dims
from graphkiln.ops import Builder, Normalize
from graphkiln.ops.lowerings.operands import (
    along_channels,
    broadcast_into,
    group_size,
    is_given,
    per_channel,
    require_positive,
)
from graphkiln.ops.shape_rules import normal_axes, normal_axis


def _channels(x: Value) -> Dim:
    return x.shape[normal_axis(1, x.rank)]


def _moments(g: Builder, x: Value, axes: Sequence[int], *, centred: bool = True) -> tuple[Value, Value]:
    """The mean and the variance."""
    mean = g.mean(x, axes)
    deviations = x - mean if centred else x
    return mean, g.mean(deviations * deviations, axes)


def _normalized(g: Builder, x: Value, axes: Iterable[int], epsilon: float, *, centred: bool = True) -> Value:
    return g.emit(Normalize(tuple(axes), epsilon, centred), g.widen(x))


@importer("BatchNormalization")
def batch_normalization(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    node: NodeInfo,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
) -> list[Value]:
    wide = g.widen(x[:, None] if x.rank == 1 else x)
    shape = (_channels(wide),) if spatial else wide.shape[1 : 1 + scale.rank]

    def spread(parameter: Value) -> Value:
        parameter = g.with_shape(parameter, shape, "the sizes of a parameter and the channels")
        return along_channels(g, g.cast(parameter, wide.dtype), wide.rank)

    used, statistics = (spread(mean), spread(variance)), []
    # Before opset 14, naming an output for the statistics was what asked for training mode.
    if training_mode or (node.opset < 14 and node.named_outputs > 1 and not is_test):
        current = _moments(g, wide, [0, *range(1 + len(shape), wide.rank)])
        running = [old * momentum + new * (1 - momentum) for old, new in zip(used, current, strict=True)]
        statistics = [g.cast(g.reshape(value, shape), mean.dtype) for value in (*running, *current)]
        used = current
    factor = spread(scale) / g.apply("sqrt", used[1] + epsilon)
    y = wide * factor + (spread(bias) - used[0] * factor)
    return [g.cast(g.reshape(y, x.shape), x.dtype), *statistics]


@importer("InstanceNormalization")
def instance_normalization(
    g: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    y = _normalized(g, x, range(2, x.rank), epsilon)
    return g.cast(y * per_channel(g, scale, y, "the scale") + per_channel(g, bias, y, "the bias"), x.dtype)


@importer("GroupNormalization")
def group_normalization(
    g: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    require_positive(num_groups=num_groups)
    grouped = g.reshape(x, (x.shape[0], num_groups, group_size(g, _channels(x), num_groups), *x.shape[2:]))
    y = _normalized(g, grouped, range(2, grouped.rank), epsilon)
    # Before opset 21 there was a scale for each group, not for each channel.
    if not g.assume(dims.equal(scale.tensor.size, num_groups), 0):
        y = g.reshape(y, x.shape)
    y = y * per_channel(g, scale, y, "the scale") + per_channel(g, bias, y, "the bias")
    return g.cast(g.reshape(y, x.shape), x.dtype)


def normalize_layer(
    g: Builder, x: Value, scale: Value, bias: Value | None, axis: int, epsilon: float, *, centred: bool
) -> list[Value]:
    """The result, the mean and the inverse of the deviation, none of them rounded to a narrow type."""
    axes = range(normal_axis(axis, x.rank), x.rank)
    y = _normalized(g, x, axes, epsilon, centred=centred)
    y = y * broadcast_into(g, g.cast(scale, y.dtype), y.shape)
    if is_given(bias):
        y = y + broadcast_into(g, g.cast(bias, y.dtype), y.shape)
    mean, variance = _moments(g, g.widen(x), axes, centred=centred)
    return [y, mean, 1 / g.apply("sqrt", variance + epsilon)]


@importer("LayerNormalization")
def layer_normalization(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    """Some exporters leave `stash_type` at 0, which is no type. The default then holds."""
    y, *statistics = normalize_layer(g, x, scale, bias, axis, epsilon, centred=True)
    return [g.cast(y, x.dtype), *(g.cast(value, element_type(stash_type or 1)) for value in statistics)]


@importer("RMSNormalization", "SimplifiedLayerNormalization")  # the second is ONNX Runtime's name for it
def rms_normalization(
    g: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y, _, inverse = normalize_layer(g, x, scale, None, axis, epsilon, centred=False)
    return [g.cast(y, scale.dtype), g.cast(inverse, element_type(stash_type or 1))]


@importer("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    g: Builder, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    wide = g.widen(x)
    mean, variance = _moments(g, wide, normal_axes(axes or range(x.rank), x.rank))
    return g.cast((wide - mean) / (g.apply("sqrt", variance) + epsilon), x.dtype)


@importer("LpNormalization")
def lp_normalization(g: Builder, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = (l1_norm if p == 1 else l2_norm)(g, x, [axis])
    return g.cast(g.where(g.apply("eq", norm, 0), 0, g.widen(x) / norm), x.dtype)


@importer("LRN")
def local_response_normalization(
    g: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    """The sum over neighbouring channels is a pool, in a view where channels are the only spatial axis."""
    wide = g.widen(x)
    window = Geometry(kernel_shape=[size], auto_pad="SAME_UPPER").completed(1).sliding(g, (_channels(x),))
    squares = g.move_axis(wide * wide, 1, -1)
    rows = g.reshape(squares, (dims.product(squares.shape[:-1]), 1, _channels(x)))
    sums = g.move_axis(g.reshape(pool(g, "add", rows, window), squares.shape), -1, 1)
    base = sums * (alpha / size) + bias
    if alpha >= 0 and bias > 0:  # the base is positive, and this is quicker than a power
        return g.cast(wide * g.apply("exp", g.apply("log", base) * -beta), x.dtype)
    return g.cast(wide * g.apply("pow", base, -beta), x.dtype)
