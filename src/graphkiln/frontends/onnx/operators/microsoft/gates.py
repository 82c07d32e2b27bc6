"""The gates around linear attention and shared experts."""

from __future__ import annotations

from typing import Literal

from graphkiln.frontends.onnx.operators.activations import softplus, swish
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.frontends.onnx.operators.normalisation import rms_normalization
from graphkiln.ir import Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import broadcast_into, group_size, require_positive, require_rank


@microsoft("LinearAttentionGate")
def linear_attention_gate(
    g: Builder, a: Value, bias: Value, decay_scale: Value, b: Value | None = None
) -> list[Value | None]:
    bias, decay_scale = (broadcast_into(g, x, a.shape) for x in (bias, decay_scale))
    decay = g.cast(decay_scale * softplus(g, g.widen(a) + bias), a.dtype)
    return [decay, b and g.apply("sigmoid", b)]


@microsoft("GatedRMSNorm")
def gated_rms_normalization(
    g: Builder,
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    """The last axis may hold several heads, each as long as `scale`."""
    size = g.assume(require_rank(scale, 1, "the scale")[0])
    require_positive(head_size=size)
    heads = g.reshape(g.widen(x), (*x.shape[:-1], group_size(g, x.shape[-1], size), size))
    y, _ = rms_normalization(g, heads, g.widen(scale), epsilon=epsilon)
    gate = g.reshape(g.widen(g.with_shape(gate, x.shape, "the sizes of the gate and the input")), y.shape)
    y = y * (g.apply("sigmoid", gate) if activation == "sigmoid" else swish(g, gate))
    return g.reshape(g.cast(y, x.dtype), x.shape)


@microsoft("GatedAdd")
def gated_add(g: Builder, x: Value, y: Value, gate: Value) -> Value:
    return x + broadcast_into(g, y, x.shape) * broadcast_into(g, gate, x.shape)
