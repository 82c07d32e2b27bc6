"""Mapped dimensions as an axis of an ordinary tensor, with a row for each address that exists.

Three documents with the tensors {a: 1, c: 2}, {} and {b: 3} share one axis of three rows:

    value    1  2  3
    labels   a  c  b
    owners   0  0  2
    offsets  0  2  2  3

A value may have several such axes, and then has a block for each combination of their rows. So a cross
product is only broadcasting, and a sum of products is still a matmul.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.named import Axis, Hidden, Named, Sizes, own_sizes, spread
from graphkiln.frontends.vespa.slicing import gather
from graphkiln.ir import Dim, DType, Symbol, Value, dims
from graphkiln.ops import Builder, Cumulative, NonZero

# Limits on a cross product, in one run. Each address that is listed takes about ten words to keep track of.
MAX_LISTED_ADDRESSES = 2**26
MAX_ADDRESSES = 2**28
MAX_CELLS = 2**35


@dataclass(eq=False)
class Rows(Hidden):
    """No two rows have the same owner and labels. With no labels, a row says that its owner has cells."""

    labels: dict[str, Value]  # a vector of ids for each dimension
    outer: Sizes  # the hidden axes along which the addresses differ; a value with these rows lacks them
    owners: Value  # each row's position along `outer`, counted row-major; it ascends
    offsets: Value  # where the rows of each such position start, and then their number
    joins: dict[Rows, Join] = field(default_factory=dict)  # those that have been built, by the other side

    @property
    def size(self) -> Dim:
        return self.owners.shape[0]

    @staticmethod
    def by_counts(g: Builder, labels: dict[str, Value], outer: Sizes, counts: Value, size: Dim) -> Rows:
        offsets = running_totals(g, counts)
        return Rows(labels, outer, _owners(g, offsets, size), offsets)

    @staticmethod
    def shared(g: Builder, labels: dict[str, Value], size: Dim) -> Rows:
        """The same for every document."""
        return Rows(labels, {}, g.full([size], 0, DType.INT64), g.constant([0, size], DType.INT64))

    def follows(self, axis: Hidden) -> bool:
        return axis is self or axis in self.outer

    def coordinates(self, g: Builder) -> dict[Axis, Value]:
        return unravelled(g, self.owners, self.outer)

    def with_labels(self, labels: dict[str, Value]) -> Rows:
        return Rows(labels, self.outer, self.owners, self.offsets)

    def counts(self) -> Value:
        return run_lengths(self.offsets)


class Join(NamedTuple):
    rows: Rows
    sources: dict[Rows, Value]  # for each side, the row of it that each of these came from


def rows_of(*operands: Named) -> list[Rows]:
    return list(dict.fromkeys(axis for x in operands for axis in x.axes if isinstance(axis, Rows)))


def outer_of(*operands: Named) -> Sizes:
    """The hidden axes that their cells or their addresses differ along."""
    outer: Sizes = {}
    for x in operands:
        for axis, size in x.sizes.items():
            if isinstance(axis, Hidden):
                outer |= axis.outer if isinstance(axis, Rows) else {axis: size}
    return outer


def moved(g: Builder, x: Named, rows: Rows, sources: Mapping[Rows, Value]) -> Named:
    """`x` with `rows` in place of its axes in `sources`, and of those in `rows.outer`."""
    picks = {
        axis: index for axis, index in (*rows.coordinates(g).items(), *sources.items()) if axis in x.axes
    }
    if not picks:
        return x
    result = gather(g, x, {axis: Named(index, (rows,)) for axis, index in picks.items()})
    return Named(result.value, result.axes, x.type)


def block_sizes(x: Named, rows: Rows) -> Sizes:
    return {rows: rows.size} | own_sizes(x.type)


def as_hidden(*operands: Named) -> dict[Rows, Hidden]:
    """Plain axes in place of their rows, for a lambda, which sees one block or one cell and no address."""
    return {rows: Hidden() for rows in rows_of(*operands)}


def as_rows(g: Builder, x: Named, axes: Mapping[Rows, Hidden], type: Type) -> Named:
    """The tensor whose blocks a lambda gave along the axes from `as_hidden`."""
    x = x.relabelled({axis: rows for rows, axis in axes.items()}, type)
    sizes = x.sizes | {rows: rows.size for rows in axes}
    x = Named(spread(g, x, sizes), tuple(sizes), type)
    for rows in axes:
        x = moved(g, x, rows, {})
    return x


def renamed(x: Named, names: Mapping[str, str]) -> dict[Rows, Rows]:
    """New axes for its rows that change. `x` against the result is then a cross product, as it must be."""
    changing = (rows for rows in rows_of(x) if not names.keys().isdisjoint(rows.labels))
    return {
        rows: rows.with_labels({names.get(key, key): ids for key, ids in rows.labels.items()})
        for rows in changing
    }


def kept(g: Builder, rows: Rows, flags: Value) -> tuple[Rows, Value]:
    """The rows whose flag is set, and their positions among all."""
    positions = g.emit(NonZero(Symbol("blocks", late=True)), flags)
    offsets = g.gather(running_totals(g, g.cast(flags, DType.INT64)), 0, rows.offsets)
    subset = Rows(labels_at(g, rows, positions), rows.outer, g.gather(rows.owners, 0, positions), offsets)
    return subset, positions


def labels_at(g: Builder, rows: Rows, positions: Value) -> dict[str, Value]:
    return {name: g.gather(ids, 0, positions) for name, ids in rows.labels.items()}


class Runs(NamedTuple):
    """Some runs of consecutive positions, one after another."""

    positions: Value
    owners: Value  # the run that each belongs to
    offsets: Value


def runs(g: Builder, bounds: Value, chosen: Value) -> Runs:
    """The positions from `bounds[i]` up to `bounds[i + 1]`, for each `i` in `chosen`."""
    offsets = running_totals(g, g.gather(run_lengths(bounds), 0, chosen))
    (total,) = g.sizes_in(g.narrow(offsets, 0, chosen.shape[0], 1))
    require_within(g, total, MAX_LISTED_ADDRESSES, "addresses that must be listed")
    owners = _owners(g, offsets, size := dims.maximum(total, 0))
    shifts = g.gather(bounds, 0, chosen) - g.narrow(offsets, 0, 0, chosen.shape[0])
    return Runs(g.iota(size) + g.gather(shifts, 0, owners), owners, offsets)


def require_within(g: Builder, count: Dim, limit: int, what: str) -> None:
    message = (
        f"a cross product of mapped tensors has {{}} {what}, past the limit of 2^{limit.bit_length() - 1}"
    )
    g.require(count, "<=", limit, message, count)


def running_totals(g: Builder, counts: Value) -> Value:
    """0, and then the total up to each count."""
    return g.emit(Cumulative("add", 0), g.concat([g.constant(np.zeros(1, np.int64)), counts], 0))


def run_lengths(offsets: Value) -> Value:
    g, count = offsets.builder, offsets.shape[0] - 1
    return g.narrow(offsets, 0, 1, count) - g.narrow(offsets, 0, 0, count)


def unravelled(g: Builder, flat: Value, sizes: Sizes) -> dict[Axis, Value]:
    coordinates: dict[Axis, Value] = {}
    for remaining, (axis, size) in reversed(list(enumerate(sizes.items()))):
        coordinates[axis], flat = (flat % size, flat / size) if remaining else (flat, flat)
    return coordinates


def ravelled(g: Builder, coordinates: Mapping[Axis, Value], sizes: Sizes, count: Dim) -> Value:
    """Row-major positions along `sizes`. The coordinates may have more axes than that."""
    flat = None
    for axis, size in sizes.items():
        flat = coordinates[axis] if flat is None else flat * size + coordinates[axis]
    return g.full([count], 0, DType.INT64) if flat is None else flat


def _owners(g: Builder, offsets: Value, size: Dim) -> Value:
    """A row's owner is the number of segments that end at it or before."""
    ends = g.narrow(offsets, 0, 1, offsets.shape[0] - 1)
    marks = g.scatter(
        g.full([size + 1], 0, DType.INT64), 0, [ends], g.full(ends.shape, 1, DType.INT64), "add"
    )
    return g.narrow(g.emit(Cumulative("add", 0), marks), 0, 0, size)
