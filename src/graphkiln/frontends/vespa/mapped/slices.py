"""Slices of tensors that may have mapped dimensions."""

from __future__ import annotations

from collections.abc import Mapping

from graphkiln.frontends.vespa.mapped.groups import combined
from graphkiln.frontends.vespa.mapped.joins import aligned, listed, one_for_each
from graphkiln.frontends.vespa.mapped.labels import INTEGER_LIMIT
from graphkiln.frontends.vespa.mapped.rows import outer_of, rows_of
from graphkiln.frontends.vespa.mapped.subsets import filtered
from graphkiln.frontends.vespa.named import Named, hidden_sizes, spread
from graphkiln.frontends.vespa.slicing import in_range, peek
from graphkiln.ir import DType
from graphkiln.ops import Builder


def sliced(g: Builder, x: Named, labels: Mapping[str, Named], indices: Mapping[str, Named]) -> Named:
    """An absent label or an index out of range gives no cells if a mapped dimension stays, or else zeros."""
    for name, ids in labels.items():
        x = _at_label(g, x, name, ids)
    for name, index in indices.items() if x.type.mapped else ():
        if inside := in_range(g, index, x.type.sizes[name]):
            x, _ = filtered(g, *listed(g, x, outer_of(x, inside)), inside)
    x, *positions = aligned(g, [x, *indices.values()])
    return peek(g, x, dict(zip(indices, positions, strict=True)))


def as_label(g: Builder, number: Named) -> Named:
    """The id of the label that is its whole part. NaN or a huge number gives an id that no label has."""
    wide = g.cast(number.value, DType.FLOAT64)
    bounded = g.where(g.apply("abs", wide) < INTEGER_LIMIT, wide, INTEGER_LIMIT)
    return Named(g.cast(bounded, DType.INT64), number.axes)


def _at_label(g: Builder, x: Named, name: str, ids: Named) -> Named:
    """A join with a tensor that has only that label, which may differ along hidden axes."""
    outer = hidden_sizes(ids)
    wanted = one_for_each(g, outer, {name: g.flatten(spread(g, ids, outer))})
    _, x = aligned(g, [Named(wanted.owners, (wanted,)), x])
    type, rows = x.type.without([name]), next(rows for rows in rows_of(x) if name in rows.labels)
    labels = {other: column for other, column in rows.labels.items() if other != name}
    x = x.relabelled({rows: rows.with_labels(labels)}, x.type)
    # Once no label is left, each document has one row or none, and the largest is that row or zeros.
    return Named(x.value, x.axes, type) if type.mapped else combined(g, x, "max", type)
