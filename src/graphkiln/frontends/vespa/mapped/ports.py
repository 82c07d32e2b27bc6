"""A mapped tensor goes into a graph, and comes out of one, as three arrays.

NAME           [rows, *indexed sizes]     the blocks of all documents, one document after another
NAME labels    [mapped dimensions, rows]  their addresses, as ids
NAME counts    [documents]                how many each document has; only in a batch
"""

from __future__ import annotations

from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.mapped.joins import listed
from graphkiln.frontends.vespa.mapped.rows import Rows
from graphkiln.frontends.vespa.named import Named, Sizes, from_sorted, to_sorted
from graphkiln.ir import DType, Symbol, TensorType, Value
from graphkiln.ops import Builder

LABELS, COUNTS = " labels", " counts"  # no feature's name has a space in it


def array_types(name: str, type: Type, documents: Sizes) -> dict[str, TensorType]:
    size = Symbol(f"blocks of {name}")
    return {
        name: TensorType(type.dtype, (size, *type.shape)),
        name + LABELS: TensorType(DType.INT64, (len(type.mapped), size)),
        **({name + COUNTS: TensorType(DType.INT64, tuple(documents.values()))} if documents else {}),
    }


def mapped_input(g: Builder, name: str, type: Type, documents: Sizes) -> Named:
    blocks, ids, *counts = (g.input(each, key) for key, each in array_types(name, type, documents).items())
    labels, size = {dimension: ids[row] for row, dimension in enumerate(type.mapped)}, blocks.shape[0]
    rows = Rows.by_counts(g, labels, documents, counts[0], size) if counts else Rows.shared(g, labels, size)
    return from_sorted(g, blocks, type, {rows: size})


def mapped_output(g: Builder, name: str, x: Named, documents: Sizes) -> dict[str, Value]:
    x, rows = listed(g, x, documents)
    return {
        name: g.cast(to_sorted(g, x, {rows: rows.size}), x.type.dtype),
        name + LABELS: g.stack([rows.labels[dimension] for dimension in x.type.mapped], 0),
        **({name + COUNTS: rows.counts()} if documents else {}),
    }
