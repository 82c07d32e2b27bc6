"""Operations whose results have some of a tensor's addresses, or those of two tensors together."""

from __future__ import annotations

import math

from graphkiln.frontends.vespa.language.types import joined
from graphkiln.frontends.vespa.mapped.joins import found_in, listed
from graphkiln.frontends.vespa.mapped.rows import Rows, block_sizes, kept, moved, outer_of
from graphkiln.frontends.vespa.named import Named, from_sorted, spread, stored, to_sorted
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.segments import SegmentSort


def filtered(g: Builder, x: Named, rows: Rows, flags: Named) -> tuple[Named, Rows]:
    """`x` is listed along `rows`. The flags may differ along those, or along their outer axes."""
    subset, positions = kept(g, rows, spread(g, moved(g, flags, rows, {}), {rows: rows.size}))
    return moved(g, x, subset, {rows: positions}), subset


def either(g: Builder, condition: Named, a: Named, b: Named) -> Named:
    """`if` between tensors whose addresses may differ."""
    outer = outer_of(condition, a, b)
    negated = Named(~condition.value, condition.axes)
    return _union(
        g, *filtered(g, *listed(g, a, outer), condition), *filtered(g, *listed(g, b, outer), negated)
    )


def overlaid(g: Builder, below: Named, above: Named) -> Named:
    """The blocks of `above`, and those of `below` at all other addresses. The type is that of `above`."""
    outer = outer_of(below, above)
    (below, hidden), (above, rows) = listed(g, below, outer), listed(g, above, outer)
    if hidden is rows:
        return above
    shows = Named(found_in(g, rows, hidden) < 0, (hidden,))
    return _union(g, above, rows, *filtered(g, below, hidden, shows))


def _union(g: Builder, a: Named, first: Rows, b: Named, second: Rows) -> Named:
    """They have the same outer axes, and no address in common. Each owner's rows of `a` come first."""
    places_a = g.iota(first.size) + g.gather(second.offsets, 0, first.owners)
    places_b = g.iota(second.size) + g.gather(first.offsets, 0, second.owners + 1)
    order = _inverse(g, g.concat([places_a, places_b], 0))

    def interleaved(x: Value, y: Value) -> Value:
        return g.gather(g.concat([x, y], 0), 0, order)

    labels = {name: interleaved(ids, second.labels[name]) for name, ids in first.labels.items()}
    rows = Rows(labels, first.outer, interleaved(first.owners, second.owners), first.offsets + second.offsets)
    blocks = (g.cast(spread(g, x, block_sizes(x, own)), a.type.dtype) for x, own in ((a, first), (b, second)))
    return Named(interleaved(*blocks), tuple(block_sizes(a, rows)), a.type)


def cell_places(g: Builder, x: Named, rows: Rows, *, descending: bool) -> Named:
    """Each cell's place among all of its tensor's. `x` is listed along `rows`."""
    type, width = joined(x.type), math.prod(x.type.shape)
    cells = g.flatten(g.cast(to_sorted(g, x, {rows: rows.size}), type.dtype))
    order = g.emit(SegmentSort(), -cells if descending else cells, rows.offsets * width)
    starts = g.gather(rows.offsets, 0, rows.owners)[:, None] * width
    places = g.reshape(_inverse(g, order), (rows.size, width)) - starts
    return from_sorted(g, stored(g, places, type.cell), type, {rows: rows.size})


def _inverse(g: Builder, permutation: Value) -> Value:
    (size,) = permutation.shape
    return g.scatter(g.full([size], 0, DType.INT64), 0, [permutation], g.iota(size))
