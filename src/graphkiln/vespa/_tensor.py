"""A tensor with mapped dimensions, as programs take and give it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.vespa import values
from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.mapped import values as mapped_values
from graphkiln.frontends.vespa.mapped.labels import INTEGER_LIMIT, label_text
from graphkiln.frontends.vespa.mapped.values import Blocks
from graphkiln.ir import Array

_parsed = lru_cache(256)(Type.parse)  # a batch has the same type many times


class Tensor:
    """A sparse or mixed tensor: some addresses along its mapped dimensions, each with a dense block.

    Args:
        type: Such as "tensor<int8>(token{},x[16])".
        cells: An array with a row for each address, and then an axis for each indexed dimension, in the
            sorted order of their names. It is not copied if it has the cells' own type.
        labels: Each row's label, as strings or integers; with several mapped dimensions, a dict of those by
            dimension. By default, the rows' numbers. The last of two rows with one address wins.
    """

    __slots__ = ("_blocks", "_type")

    def __init__(self, type: str, cells: Any, labels: Any = None) -> None:
        try:
            self._type = _parsed(str(type))
            if not self._type.mapped:
                raise ModelError(f"{type} has no mapped dimension; pass a dense tensor as an array")
            with values.expecting(self._type):
                self._blocks = _from_arrays(self._type, np.asarray(cells), labels)
        except ModelError as error:
            raise InputError(str(error)) from None

    @classmethod
    def _of(cls, type: Type, blocks: Blocks) -> Tensor:
        tensor = cls.__new__(cls)
        tensor._type, tensor._blocks = type, blocks
        return tensor

    @property
    def type(self) -> str:
        return str(self._type)

    @property
    def cells(self) -> Array:
        return self._blocks.cells

    @property
    def labels(self) -> dict[str, list[str]]:
        """For each mapped dimension, the label of each row of `cells`."""
        ids, _, hashed = self._blocks
        pairs = zip(self._type.mapped, ids.tolist(), strict=True)
        return {name: [label_text(id, hashed) for id in column] for name, column in pairs}

    def to_json(self) -> dict[str, Any]:
        """Vespa's long form. NaN is None, as Vespa writes it, and the infinities are strings."""
        names = (*self._type.mapped, *self._type.names)
        indices = list(itertools.product(*(map(str, range(size)) for size in self._type.shape)))
        addresses = itertools.product(zip(*self.labels.values(), strict=True), indices)
        cells = [
            {"address": dict(sorted(zip(names, labels + index, strict=True))), "value": json_number(value)}
            for (labels, index), value in zip(
                addresses, self.cells.astype(float).ravel().tolist(), strict=True
            )
        ]
        return {"type": self.type, "cells": cells}

    def __repr__(self) -> str:
        return f"<{self.type} with {len(self.cells)} address(es)>"


def blocks_of(value: Any, type: Type) -> Blocks:
    """From a `Tensor`, a literal, or Vespa's JSON."""
    if isinstance(value, Tensor):
        if value._type != type:
            raise ModelError(f"expected {type}, but its type is {value.type}")
        return value._blocks
    read = mapped_values.from_literal if isinstance(value, str) else mapped_values.from_json
    return read(value, type)


def _from_arrays(type: Type, cells: Array, labels: Any) -> Blocks:
    if not cells.ndim or (cells.shape[1:] != type.shape and len(cells)):
        raise ValueError(
            f"its cells have shape {list(cells.shape)}, not [rows{''.join(f', {n}' for n in type.shape)}]"
        )
    if (cells.dtype, type.cell) == (np.uint8, "int8"):  # what np.packbits gives
        cells = cells.view(np.int8)
    cells = values.narrowed(cells.reshape(len(cells), *type.shape), type)
    if labels is None and len(type.mapped) == 1:
        return Blocks(np.arange(len(cells), dtype=np.int64)[None], cells, {})
    by_name = labels if isinstance(labels, Mapping) else {type.mapped[0]: labels}
    if by_name.keys() != set(type.mapped):
        raise ValueError(f"its labels must be a dict with the keys {list(type.mapped)}")
    columns, texts = zip(*(_ids(by_name[name], len(cells)) for name in type.mapped), strict=True)
    ids = np.stack(columns)
    order = np.lexsort(columns)  # it is stable, so the last of equal addresses comes last
    if (repeats := (np.diff(ids[:, order]) == 0).all(0)).any():
        rows = np.sort(order[np.append(~repeats, True)])
        ids, cells = ids[:, rows], cells[rows]
    return Blocks(ids, cells, {id: text for each in texts for id, text in each.items()})


def _ids(labels: Any, count: int) -> tuple[Array, dict[int, str]]:
    if isinstance(labels, str) or len(labels) != count:
        raise ValueError(f"it needs a label for each of its {count} rows")
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "iu" and labels.ndim == 1:
        if np.abs(labels.astype(float)).max(initial=0) < INTEGER_LIMIT:
            return labels.astype(np.int64), {}
    elif not all(isinstance(label, str | int | np.integer) for label in labels):
        raise ValueError("a label is neither a string nor an integer")
    return mapped_values.ids_of(map(str, labels))


def json_number(number: float) -> float | str | None:
    return None if math.isnan(number) else {math.inf: "Infinity", -math.inf: "-Infinity"}.get(number, number)
