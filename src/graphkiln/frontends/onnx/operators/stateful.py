"""The layers that hybrid language models use in place of attention. Their state does not grow."""

from __future__ import annotations

from typing import Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.activations import swish
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.ir import Value, dims
from graphkiln.ops import Builder, Conv, Window
from graphkiln.ops.linear_attention import LinearAttention
from graphkiln.ops.lowerings.operands import group_size, per_channel, require_positive, require_rank

UpdateRule: TypeAlias = Literal["linear", "gated", "delta", "gated_delta"]


@importer("CausalConvWithState", since=27)
@importer("CausalConvWithState", domain="com.microsoft")
def causal_convolution(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
    channels_last: Literal[0, 1] = 0,
    ndim: Literal[1] = 1,
    state_window: Literal[0] = 0,
    state_length: Literal[0] = 0,
    state_channels_last: Literal[-1] = -1,
    state_update_capacity: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    input_channel_offset: Literal[0] = 0,
) -> list[Value]:
    taps, shape = g.assume(require_rank(weights, 3, "the weights")[2]), x.shape
    require_positive(dilation=dilation, kernel_size=taps)
    if x.rank < 3 or (x.rank > 3 and not channels_last):
        raise ModelError(f"expected batch, channel and position axes, but the input is {x.type}")

    def channels_first(y: Value) -> Value:
        if not channels_last:
            return y
        return g.move_axis(g.reshape(y, (*y.shape[:2], dims.product(y.shape[2:]))), 1, 2)

    def as_given(y: Value) -> Value:
        return g.reshape(g.move_axis(y, 1, 2), (shape[0], y.shape[2], *shape[2:])) if channels_last else y

    x, history = channels_first(x), (taps - 1) * dilation
    batch, channels, length = x.shape[0], g.assume(x.shape[1]), x.shape[2]
    x = g.with_shape(x, (batch, channels, length))
    if past is None:
        past = g.full((batch, channels, history), 0, x.dtype)
    else:
        past = g.with_shape(channels_first(past), (batch, channels, history), "the sizes of past_state")
    whole = g.concat([past, x], 2)
    weights = g.with_shape(weights, (channels, 1, taps), "the sizes of the weights and the channels")
    window = Window(kernel=(taps,), strides=(1,), dilations=(dilation,), before=(0,), output=(length,))
    y = g.emit(Conv(window, channels, x.dtype.wide), whole, weights)
    if bias is not None:
        y = y + per_channel(g, bias, y, "the bias")
    y = y if activation == "none" else swish(g, y)
    return [as_given(g.cast(y, x.dtype)), as_given(g.narrow(whole, 2, length, history))]


@importer("LinearAttention", since=27)
@importer("LinearAttention", domain="com.microsoft")
def linear_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    node: NodeInfo,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    scale: float = 0.0,
    update_rule: UpdateRule = "gated_delta",
    chunk_size: int = 64,  # a hint, which changes no result
    state_window: Literal[0] = 0,
) -> list[Value]:
    (batch, tokens, _), heads = require_rank(query, 3, "the query"), v_num_heads or kv_num_heads
    require_positive(q_num_heads=q_num_heads, kv_num_heads=kv_num_heads, v_num_heads=heads)
    depth, features = (
        g.assume(group_size(g, require_rank(x, 3)[2], count))
        for x, count in ((query, q_num_heads), (value, heads))
    )
    require_positive(head_size=depth)
    readers = max(q_num_heads // heads, 1)

    def by_head(x: Value, size: int, what: str) -> Value:
        """Where `x` has fewer heads than the state, neighbours share one."""
        own = g.assume(group_size(g, require_rank(x, 3, what)[2], size))
        if not own or heads % own:
            raise ModelError(f"{what} has {own} heads, which {heads} value heads cannot share")
        x = g.with_shape(g.widen(x), (batch, tokens, own * size), f"the sizes of the query and {what}")
        x = g.broadcast(g.reshape(x, (batch, tokens, own, 1, size)), (batch, tokens, own, heads // own, size))
        return g.reshape(x, (batch, tokens, heads, size))

    q = g.reshape(by_head(query, readers * depth, "the query"), (batch, tokens, heads, readers, depth))
    k, v = by_head(key, depth, "the key"), by_head(value, features, "the value")
    factor = rate = g.constant(1, q.dtype)
    if "gated" in update_rule:
        if decay is None:
            raise ModelError(f"update_rule {update_rule!r} needs decay")
        factor = g.apply("exp", by_head(decay, 1 if g.assume(decay.shape[-1]) == heads else depth, "decay"))
    if "delta" in update_rule:
        if beta is None:
            raise ModelError(f"update_rule {update_rule!r} needs beta")
        rate = by_head(beta, 1, "beta")
    shape = batch, heads, depth, features
    state = (
        g.with_shape(g.cast(past, q.dtype), shape, "the sizes of past_state")
        if past
        else g.full(shape, 0, q.dtype)
    )
    sequences = q, k, v, g.broadcast(factor, k.shape), g.broadcast(rate, (batch, tokens, heads, 1))
    op = LinearAttention(corrects="delta" in update_rule, records=any(node.outputs[2:]))
    y, *states = g.emit_all(op, state, *sequences)
    y = g.reshape(y * (scale or depth**-0.5), (batch, tokens, heads * readers * features))
    return [g.cast(y, query.dtype), *(g.cast(x, (past or query).dtype) for x in states)]
