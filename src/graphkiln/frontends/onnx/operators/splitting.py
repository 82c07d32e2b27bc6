"""Split, and its inverse Concat."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.shape_rules import normal_axis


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


def split_into(g: Builder, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    sizes = [g.as_size(size, "the size of a part") for size in sizes]
    g.same_size(sum(sizes), x.shape[normal_axis(axis, x.rank)], "the parts' total size and the axis's size")
    starts = itertools.accumulate(sizes, initial=0)
    return [g.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@importer("Concat")
def concat_1(g: Builder, first: Value, *rest: Value, axis: int = 1) -> Value:
    return g.concat([first, *rest], axis)


@importer("Concat", since=4)
def concat(g: Builder, first: Value, *rest: Value, axis: int) -> Value:
    return g.concat([first, *rest], axis)
