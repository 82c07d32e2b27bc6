"""Rotary embeddings that look up their angles by position: in a text, or in time, height and width."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.microsoft import Flag, microsoft
from graphkiln.frontends.onnx.operators.rotary import rotary_embedding
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import require_rank


@microsoft("RotaryEmbedding")
def rotary_embedding_at(
    g: Builder,
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Value:
    """ONNX Runtime ignores `scale` too."""
    span = rotary_embedding_dim or 2 * g.assume(require_rank(cosines, 2, "cos_cache")[1])
    if position_ids.rank < 2:  # only the first position is given
        position_ids = g.iota(x.shape[-2])[None] + g.cast(g.reshape(position_ids, ()), DType.INT64)
    heads = num_heads or g.assume(x.shape[-1]) // max(span, 1)
    cosines, sines = (table[:, : span // 2] for table in (cosines, sines))
    return rotary_embedding(
        g,
        x,
        cosines,
        sines,
        position_ids,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=span,
    )


@microsoft("MRotaryEmbedding")
def multimodal_rotary_embedding(
    g: Builder,
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: Flag = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Value:
    """Each pair of features turns by one of a token's three positions."""
    pairs, columns = sum(mrope_section), g.assume(require_rank(cosines, 2, "cos_cache")[1])
    if len(mrope_section) != 3 or min(mrope_section) < 0 or not 0 < pairs <= columns:
        raise ModelError(
            f"mrope_section must share out at most {columns} pairs in three, not {mrope_section}"
        )
    g.same_size(require_rank(position_ids, 3, "position_ids")[0], 3, "the first axis of position_ids and 3")
    heads = num_heads or g.assume(x.shape[-1]) // (2 * pairs)
    span = rotary_embedding_dim or (x.shape[-1] if x.rank == 4 else x.shape[-1] // max(heads, 1))
    g.same_size(span, 2 * pairs, "the rotated features and those of mrope_section")
    pair = np.arange(pairs)
    if mrope_layout:  # the axes take turns while each has pairs left, and time takes the rest
        axes = np.where(pair // 3 < np.array(mrope_section)[pair % 3], pair % 3, 0)
    else:
        axes = np.repeat(np.arange(3), mrope_section)
    positions = g.gather(g.move_axis(position_ids, 0, 2), 2, g.constant(axes))
    cosines, sines = (g.widen(g.gather(table, 0, positions, g.iota(pairs))) for table in (cosines, sines))
    return rotary_embedding(
        g,
        x,
        cosines * scale,
        sines * scale,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=2 * pairs,
    )
