"""GatedDeltaNet: linear attention with its heads on an axis, its gates built in, and its state transposed."""

from __future__ import annotations

from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.activations import softplus
from graphkiln.frontends.onnx.operators.microsoft import Flag, microsoft
from graphkiln.frontends.onnx.operators.microsoft.attention import cut
from graphkiln.frontends.onnx.operators.stateful import UpdateRule, linear_attention
from graphkiln.frontends.onnx.registry import NodeInfo
from graphkiln.ir import Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import group_size, require_positive, require_rank, transposed


@microsoft("GatedDeltaNet")
def gated_delta_net(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    sequence_ends: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    past: Value | None = None,
    a_log: Value | None = None,
    decay_bias: Value | None = None,
    *,
    node: NodeInfo,
    update_rule: UpdateRule = "gated_delta",
    scale: float = 0.0,
    qk_l2_norm: Flag = 0,
    gate_activation: Literal["none", "softplus", "qwen", "sigmoid", "kda"] = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: Literal["none", "sigmoid"] = "none",
    chunk_size: int = 64,  # a hint, which changes no result
    state_update_capacity: Literal[0] = 0,
) -> list[Value]:
    if sequence_ends is not None or past is None:
        raise ModelError("it needs initial_state, and sequences of one length, with no cu_seqlens")
    batch, *sizes = require_rank(past, 4, "initial_state")
    heads, features, depth = map(g.assume, sizes)
    require_positive(num_heads_v=heads, head_size_qk=depth)
    if key is None or value is None:
        leading, width = query.shape[:-1], (query.shape[-1] - heads * features) // 2
        query, key, value = cut(g, query, [g.as_size(width), width, heads * features])
    else:
        leading, width = query.shape[:-2], dims.product(query.shape[-2:])
    tokens = leading[1] if len(leading) == 2 else dims.product(leading) // dims.maximum(batch, 1)
    key_heads = g.assume(group_size(g, width, depth))

    def by_head(x: Value, count: int) -> Value:
        size = g.assume(dims.product(x.shape[len(leading) :])) // count
        return g.reshape(g.widen(x), (batch, tokens, count, size))

    require_positive(num_heads_q=key_heads)
    q, k, v = by_head(query, key_heads), by_head(key, key_heads), by_head(value, heads)
    is_bounded = gate_activation in ("sigmoid", "kda")
    if qk_l2_norm:
        epsilon = 1e-6 if is_bounded else 1e-12  # as in ONNX Runtime
        q, k = (x / g.apply("sqrt", g.reduce("add", x * x, [3]) + epsilon) for x in (q, k))
    decay, beta = (x and by_head(x, heads) for x in (decay, beta))
    if decay and gate_activation != "none":
        if a_log is None or decay_bias is None:
            raise ModelError(f"gate_activation {gate_activation!r} needs a_log and dt_bias")
        speed = g.apply("exp", g.reshape(a_log, (heads, 1)))
        decay += g.reshape(decay_bias, (heads, decay_bias.tensor.size // heads))
        if is_bounded:
            decay = gate_lower_bound * g.apply("sigmoid", speed * decay)
        else:
            decay = -speed * softplus(g, decay)
    if beta and beta_activation == "sigmoid":
        beta = g.apply("sigmoid", beta)

    def joined(x: Value) -> Value:
        return g.reshape(x, (batch, tokens, x.shape[2] * x.shape[3]))

    y, state, *_ = linear_attention(
        g,
        joined(q),
        joined(k),
        joined(v),
        transposed(g, past),
        decay and joined(decay),
        beta and joined(beta),
        node=node,
        q_num_heads=key_heads,
        kv_num_heads=heads,
        scale=scale,
        update_rule=update_rule,
    )
    return [g.cast(g.reshape(y, (*leading, heads, features)), query.dtype), transposed(g, state)]
