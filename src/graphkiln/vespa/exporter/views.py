"""Reshapes, slices and gathers: terms that read another at an address computed from their own indices."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from graphkiln.ir import Dim, dims
from graphkiln.vespa.exporter.terms import (
    Axes,
    Declaration,
    Dimension,
    Part,
    Placed,
    Precedes,
    Term,
    Use,
    present,
)

_MAX_COMPOSED_PARTS = 120


class Lookup(NamedTuple):
    """An index that is itself a cell of a term."""

    term: Term
    address: Mapping[Dimension, Dim]


Index: TypeAlias = "Dim | Lookup"


def new_indices(shape: Sequence[int]) -> list[Dim]:
    return [Dimension(size) if size > 1 else 0 for size in shape]


def reshape(x: Placed, old: Sequence[int], new: Sequence[int], cell: str) -> Placed:
    own = new_indices(new)
    flat = sum(index * math.prod(new[axis + 1 :]) for axis, index in enumerate(own))
    return view(x, own, [flat // math.prod(old[axis + 1 :]) % size for axis, size in enumerate(old)], cell)


def index_from(x: Placed, own: Sequence[Dim]) -> Index:
    """The cell of `x` at these indices, as arithmetic on them where `x` is a constant that counts evenly."""
    address = x.address(own)
    if (data := x.term.data) is not None:
        start = int(data.flat[0])
        steps = [int(data.take(1, axis).flat[0]) - start for axis in range(data.ndim)]
        grid = np.indices(data.shape, sparse=True)
        if np.all(data == start + sum(map(operator.mul, steps, grid))):
            return start + sum(map(operator.mul, steps, map(address.get, x.term.dimensions)))
    return Lookup(x.term, address)


def view(x: Placed, own: Sequence[Dim], indices: Sequence[Index], cell: str) -> Placed:
    """The tensor that has, at the indices from `new_indices`, the cell of `x` at `indices`."""
    source, address = x.term, x.address(indices)
    arithmetic = {dimension: index for dimension, index in address.items() if not isinstance(index, Lookup)}
    if source.view and len(arithmetic) == len(address):
        viewed, inner = source.view  # a view of a view reads the first tensor directly
        composed = {key: dims.substitute(index, dict(arithmetic.items())) for key, index in inner.items()}
        if len(_address_parts(composed)) <= _MAX_COMPOSED_PARTS:
            source, address, arithmetic = viewed, {**composed}, composed
    read = {symbol for index in address.values() for symbol in _symbols(index)}
    axes = tuple(index if isinstance(index, Dimension) and index in read else None for index in own)
    kept = {old: new for old, new in address.items() if isinstance(new, Dimension) and new.size == old.size}
    fixed = {old: index for old, index in address.items() if not _symbols(index)}
    if len(set(kept.values())) + len(fixed) < len(address):
        term = _generated(source, address, axes, cell)
    elif fixed:
        term = _sliced(source, kept, fixed, cell)
    else:
        olds = {new: old for old, new in kept.items()}
        return Placed(source, tuple(None if axis is None else olds[axis] for axis in axes))
    term.view = (source, arithmetic) if len(arithmetic) == len(address) else None
    return Placed(term, axes)


def _generated(source: Term, address: Mapping[Dimension, Index], axes: Axes, cell: str) -> Term:
    own = present(axes)
    parts: list[Part] = [Declaration(cell, own), "(", Use(source, None), *_address_parts(address), ")"]
    return Term(parts, own, cell, orders=[Precedes(*pair, 0) for pair in itertools.pairwise(own)])


def _sliced(
    source: Term, kept: Mapping[Dimension, Dimension], fixed: Mapping[Dimension, Index], cell: str
) -> Term:
    inner = {old: Dimension(old.size) for old in fixed}
    labels = _address_parts({inner[old]: index for old, index in fixed.items()})
    return Term([Use(source, {**kept, **inner}), *labels], list(kept.values()), cell, list(inner.values()))


def _symbols(index: Index) -> set[Dim]:
    indices = index.address.values() if isinstance(index, Lookup) else [index]
    return {symbol for each in indices for symbol in dims.symbols_of(each)}


def _address_parts(address: Mapping[Dimension, Index]) -> list[Part]:
    parts: list[Part] = []
    for dimension, index in address.items():
        parts += [", " if parts else "{", dimension, ":"]
        if isinstance(index, Lookup):
            parts += ["(", Use(index.term, None), *_address_parts(index.address), ")"]
        else:
            parts += [str(index)] if isinstance(index, int) else ["(", *_arithmetic(index), ")"]
    return [*parts, "}"] if parts else []


def _arithmetic(index: Dim) -> list[Part]:
    """A sum of multiples of indices and of their quotients. Both parsers group sums from the left."""
    parts: list[Part] = []
    for monomial, factor in sorted(dims.terms_of(index).items(), key=lambda term: term[1] < 0):
        if factor < 0:
            parts.append(" - " if parts else "0 - ")
        elif parts:
            parts.append(" + ")
        atoms = [part for atom in monomial for part in _atom(atom)]
        if not atoms or abs(factor) == 1:
            parts += atoms or [str(abs(factor))]
        else:
            parts += [f"({abs(factor)} * ", *atoms, ")"]
    return parts


def _atom(atom: dims.Atom) -> list[Part]:
    if isinstance(atom, Dimension):
        return [atom]
    assert isinstance(atom, dims.Call) and atom.function is dims.floor_div
    dividend = _arithmetic(atom.a)
    if not isinstance(atom.a, dims.Atom):
        dividend = ["(", *dividend, ")"]
    return ["floor(", *dividend, f" / {atom.b})"]
