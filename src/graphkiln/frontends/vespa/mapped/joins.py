"""Inner joins. They bring operands onto the same rows, after which cells meet as they do in dense tensors."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from graphkiln.frontends.vespa.mapped.rows import (
    MAX_ADDRESSES,
    MAX_CELLS,
    Join,
    Rows,
    kept,
    labels_at,
    moved,
    outer_of,
    ravelled,
    require_within,
    rows_of,
    runs,
    unravelled,
)
from graphkiln.frontends.vespa.named import Named, Sizes
from graphkiln.ir import Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.segments import Find, SegmentSort


def aligned(g: Builder, operands: Sequence[Named]) -> list[Named]:
    """On axes that broadcast together: rows with a dimension or an outer axis in common are joined."""
    operands = list(operands)
    while pair := next(filter(_overlap, itertools.combinations(rows_of(*operands), 2)), None):
        rows, sources = joined_rows(g, *pair)
        operands = [x if sources.keys().isdisjoint(x.axes) else moved(g, x, rows, sources) for x in operands]
    for rows in (all_rows := rows_of(*operands)):
        operands = [moved(g, x, rows, {}) for x in operands]
    if all_rows:
        sizes = {axis: size for x in operands for axis, size in x.sizes.items()}
        if len(hidden := [size for axis, size in sizes.items() if not isinstance(axis, str)]) > 1:
            require_within(g, dims.product(hidden), MAX_ADDRESSES, "addresses")
            require_within(g, dims.product(sizes.values()), MAX_CELLS, "cells")
    return operands


def _overlap(pair: tuple[Rows, Rows]) -> bool:
    a, b = pair
    return not (a.labels.keys().isdisjoint(b.labels) and a.outer.keys().isdisjoint(b.outer))


def listed(g: Builder, x: Named, outer: Sizes | None = None) -> tuple[Named, Rows]:
    """`x` with one axis of rows and no other hidden axis. `outer` must have all of `outer_of(x)`."""
    outer, (rows, *others) = outer_of(x) if outer is None else outer, rows_of(x)
    for other in others:
        rows, sources = joined_rows(g, rows, other)
        x = moved(g, x, rows, sources)
    if list(rows.outer) != list(outer):
        rows, sources = _under(g, rows, outer)
        x = moved(g, x, rows, sources)
    return x, rows


def found_in(g: Builder, table: Rows, rows: Rows) -> Value:
    """For each of `rows`, the first row of `table` that agrees with it in all that `table` has, or -1."""
    segments = ravelled(g, rows.coordinates(g), table.outer, rows.size)
    keys = (rows.labels[name] for name in table.labels)
    return g.emit(Find(), table.offsets, segments, *table.labels.values(), *keys)


class Groups(NamedTuple):
    """The rows that have the same owner and some of the same labels."""

    rows: Rows  # one for each group
    order: Value | None  # the positions that bring each group's members together, unless they are so already
    offsets: Value  # of the groups, in that order


def grouped(g: Builder, rows: Rows, names: Collection[str]) -> Groups:
    labels = {name: ids for name, ids in rows.labels.items() if name in names}
    if not labels:
        present, positions = kept(g, one_for_each(g, rows.outer, {}), rows.counts() > 0)
        return Groups(
            present, None, g.concat([g.gather(rows.offsets, 0, positions), g.constant([rows.size])], 0)
        )
    partial = rows.with_labels(labels)
    firsts = found_in(g, partial, partial)
    order = g.emit(SegmentSort(), firsts, rows.offsets)  # so a group's first member is the one that was found
    in_order = rows.with_labels(labels_at(g, partial, order))
    leaders, starts = kept(g, in_order, g.apply("eq", g.gather(firsts, 0, order), order))
    return Groups(leaders, order, g.concat([starts, g.constant([rows.size])], 0))


def one_for_each(g: Builder, outer: Sizes, labels: dict[str, Value]) -> Rows:
    """A row for each position along `outer`."""
    count = dims.product(outer.values())
    return Rows(labels, outer, g.iota(count), g.iota(count + 1))


def joined_rows(g: Builder, a: Rows, b: Rows) -> Join:
    """A row for each pair that agrees in the dimensions and outer axes that the two have in common."""
    if b not in a.joins:
        # The side that has more looks its rows up in the other: a document's in a query's, say.
        more, fewer = sorted((a, b), key=lambda rows: (-len(rows.outer), -len(rows.labels)))
        a.joins[b] = b.joins[a] = _join(g, more, fewer)
    return a.joins[b]


def _join(g: Builder, a: Rows, b: Rows) -> Join:
    if not b.outer.keys() <= a.outer.keys():
        wider, origins = _under(g, a, a.outer | b.outer)
        rows, sources = _join(g, wider, b)
        return Join(rows, {a: g.gather(origins[a], 0, sources[wider]), b: sources[b]})
    shared = [name for name in b.labels if name in a.labels]
    if not shared:
        return _paired(g, a, b, b.offsets, ravelled(g, a.coordinates(g), b.outer, a.size))
    groups = grouped(g, b, shared) if len(shared) < len(b.labels) else None
    found = found_in(g, groups.rows if groups else b, a)
    matched, positions = kept(g, a, found >= 0)
    found = g.gather(found, 0, positions)
    if not groups:
        return Join(matched, {a: positions, b: found})
    rows, sources = _paired(g, matched, b, groups.offsets, found, groups.order)
    return Join(rows, {a: g.gather(positions, 0, sources[matched]), b: sources[b]})


def _paired(g: Builder, a: Rows, b: Rows, bounds: Value, chosen: Value, order: Value | None = None) -> Join:
    """Each row of `a` with all of the run of `b` that is `chosen` for it."""
    in_b, in_a, offsets = runs(g, bounds, chosen)
    in_b = in_b if order is None else g.gather(order, 0, in_b)
    labels = labels_at(g, b, in_b) | labels_at(g, a, in_a)
    rows = Rows(labels, a.outer, g.gather(a.owners, 0, in_a), g.gather(offsets, 0, a.offsets))
    return Join(rows, {a: in_a, b: in_b})


def _under(g: Builder, rows: Rows, outer: Sizes) -> Join:
    """The rows repeated along more outer axes."""
    count = dims.product(outer.values())
    segments = ravelled(g, unravelled(g, g.iota(count), outer), rows.outer, count)
    positions, owners, offsets = runs(g, rows.offsets, segments)
    return Join(Rows(labels_at(g, rows, positions), outer, owners, offsets), {rows: positions})
