"""Chains of conversions."""

from __future__ import annotations

from graphkiln.ir import DType, Node, Value
from graphkiln.ops import Builder, Cast
from graphkiln.passes.engine import rewrite
from graphkiln.passes.matching import input_of


def is_lossless(source: DType, target: DType) -> bool:
    """Whether every value of one type, NaN and infinity included, is also a value of the other."""
    if target.is_float:
        if source.is_float:
            return source is target or (target.bits >= 32 and target.bits > source.bits)
        return target.bits >= 16 and target.bits >= 2 * source.bits  # half of its bits are digits, or more
    (low, high), (lowest, highest) = source.extremes, target.extremes
    return lowest <= low and high <= highest


@rewrite(Cast)
def skip_lossless_cast(g: Builder, outer: Node) -> Value | None:
    (middle,) = outer.inputs
    source = input_of(middle, Cast)
    if source is None or not is_lossless(source.dtype, middle.dtype):
        return None
    if middle.dtype.is_float and source.dtype.kind == "signed" and outer.op.dtype is DType.UINT64:
        return None  # a negative float saturates, where a negative integer wraps
    return g.cast(source, outer.op.dtype)


RULES = (skip_lossless_cast,)
