"""Takes apart the operators that torch's transformer layers call in inference, which its exporter lacks."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

_PADDING_MASK = 1  # it is [batch, keys]; the other kinds of mask broadcast as they are


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_weights else weights) if need_weights else None


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, up_weight, up_bias)), down_weight, down_bias)

    for step, *norm in (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift):
        if norm_first:
            x = x + step(functional.layer_norm(x, [width], *norm, epsilon))
        else:
            x = functional.layer_norm(x + step(x), [width], *norm, epsilon)
    return x


DECOMPOSITIONS = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
