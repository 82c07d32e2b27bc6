"""Split, and its inverse Concat."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.shape_rules import common_dtype, normal_axis, with_item


@importer("Split")
def split_1(
    g: Builder,
    x: Value,
    sizes: Value | None = None,
    *,
    node: NodeInfo,
    axis: int = 0,
    split: list[int] | None = None,
) -> list[Value]:
    given = g.sizes_in(g.cast(sizes, DType.INT64)) if sizes else split
    length, count = x.shape[normal_axis(axis, x.rank)], len(node.outputs)
    return _split_for(g, x, axis, given or [length // count] * count, node)


@importer("Split", since=18)
def split_18(
    g: Builder,
    x: Value,
    sizes: Value | None = None,
    *,
    node: NodeInfo,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Value]:
    if sizes is not None:
        return _split_for(g, x, axis, g.sizes_in(sizes), node)
    if num_outputs not in (None, len(node.outputs)):
        raise ModelError(f"num_outputs is {num_outputs}, but it has {len(node.outputs)} outputs")
    length, count = x.shape[normal_axis(axis, x.rank)], len(node.outputs)
    all_but_last = [dims.ceil_div(length, count)] * (count - 1)
    return split_into(g, x, axis, [*all_but_last, length - sum(all_but_last)])


def _split_for(g: Builder, x: Value, axis: int, sizes: Sequence[Dim], node: NodeInfo) -> list[Value]:
    if len(sizes) != len(node.outputs):
        raise ModelError(f"it has {len(sizes)} sizes for {len(node.outputs)} outputs")
    return split_into(g, x, axis, sizes)


def split_into(
    g: Builder,
    x: Value,
    axis: int,
    sizes: Sequence[Dim],
    what: str = "the parts' total size and the axis's size",
) -> list[Value]:
    sizes = [g.as_size(size, "the size of a part") for size in sizes]
    g.same_size(sum(sizes), x.shape[normal_axis(axis, x.rank)], what)
    starts = itertools.accumulate(sizes, initial=0)
    return [g.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@importer("Concat")
def concat_1(g: Builder, first: Value, *rest: Value, axis: int = 1) -> Value:
    return concat(g, first, *rest, axis=axis)


@importer("Concat", since=4)
def concat(g: Builder, first: Value, *rest: Value, axis: int) -> Value:
    """A part of length 0 may have any other sizes, as has the empty list that a model starts to gather in."""
    parts = [first, *rest]
    common_dtype(*(part.tensor for part in parts))
    parts = [part for part in parts if part.shape != (0,)] or [first]  # PyTorch allows this at any rank
    if len({part.rank for part in parts}) == 1:
        parts = _without_empty_misfits(g, parts, normal_axis(axis, parts[0].rank))
    return g.concat(parts, axis)


def _without_empty_misfits(g: Builder, parts: list[Value], axis: int) -> list[Value]:
    """If the other sizes differ, the parts that are not empty. Where only a run shows it, in a variant."""
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    first, *others = dict.fromkeys(with_item(part.shape, axis, 0) for part in parts)
    lengths = dict.fromkeys(part.shape[axis] for part in parts if not dims.is_late(part.shape[axis]))
    if not others or not lengths or any(map(dims.is_late, itertools.chain(first, *others))):
        return parts
    equalities = (dims.equal(a, b) for shape in others for a, b in zip(first, shape, strict=True))
    all_fit, shortest = reduce(dims.minimum, equalities), reduce(dims.minimum, lengths)
    if g.assume(dims.less(0, all_fit + shortest), 1):
        return parts
    empty = {length for length in lengths if not g.assume(dims.less(0, length), 1)}
    return [part for part in parts if part.shape[axis] not in empty] or parts[:1]
