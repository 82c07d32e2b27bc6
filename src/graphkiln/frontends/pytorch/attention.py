"""torch's attention in ONNX's operators.

A query that sees no key, as under left padding, gives zeros in torch. The exporter's own translation gives
NaN or a mean of the values.
"""

# The exporter reads the annotations, to tell inputs from attributes.
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.onnx_types import TensorType


def attention(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    attn_mask: TensorType | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p:
        raise NotImplementedError("attention has dropout, which is for training")

    def number(x: float) -> Any:
        return op.Constant(value=ir.tensor(x, dtype=query.dtype))

    rank = len(query.shape)
    if enable_gqa:
        key, value = (_with_heads(x, query.shape[-3]) for x in (key, value))
    scores = op.MatMul(query, op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
    if scale is None:
        scores = op.Div(scores, op.Sqrt(op.Cast(op.Shape(query, start=-1), to=query.dtype)))
    else:
        scores = op.Mul(scores, number(scale))
    if is_causal:
        rows, columns = (op.Range(0, op.Squeeze(op.Shape(x, start=-2, end=-1)), 1) for x in (query, key))
        is_seen = op.GreaterOrEqual(op.Unsqueeze(rows, [1]), columns)
        scores = op.Add(scores, op.Where(is_seen, number(0), number(-torch.inf)))
    if attn_mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    if attn_mask.dtype == ir.DataType.BOOL:
        attn_mask = op.Where(attn_mask, number(0), number(-torch.inf))
    weights = op.Softmax(op.Add(scores, op.Cast(attn_mask, to=query.dtype)), axis=-1)
    return op.MatMul(op.Where(op.IsNaN(weights), number(0), weights), value)


def attention_on_cpu(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: TensorType | None = None,
    scale: float | None = None,
) -> Any:
    """What `torch.compile` makes of it. Only gradients need its second result."""
    result = attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa=True)
    return result, op.Constant(value_floats=[0.0])


def _with_heads(x: Any, heads: Any) -> Any:
    """Each head is repeated for the queries that share it."""
    if x.shape[-3] == heads:
        return x
    repeated = op.Expand(op.Unsqueeze(x, [-3]), [heads // x.shape[-3], 1, 1])
    shape = op.Concat(op.Shape(x, end=-3), op.Constant(value_ints=[heads]), op.Shape(x, start=-2), axis=0)
    return op.Reshape(repeated, shape, allowzero=1)


TRANSLATIONS = {
    torch.ops.aten.scaled_dot_product_attention.default: attention,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default: attention_on_cpu,
}
