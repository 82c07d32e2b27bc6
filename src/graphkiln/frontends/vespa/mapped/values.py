"""Reads the values of mapped tensors: from Vespa's JSON, from literals, and from a field's collection."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln.frontends.vespa import values
from graphkiln.frontends.vespa.language.parser import unquoted
from graphkiln.frontends.vespa.language.spans import STRING
from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.mapped.labels import FIRST_HASH, label_id
from graphkiln.ir import Array

Address = tuple[str, ...]  # a label for each mapped dimension, in Vespa's order

_HEX_BLOCK = re.compile(rf"{STRING}|:\s*([0-9A-Fa-f]+)(?=\s*[,}}])")
_ITEM = re.compile(rf"{STRING}|[^\s,:]+")


class Blocks(NamedTuple):
    """A mapped tensor's contents. No address is there twice."""

    ids: Array  # [mapped dimensions, blocks]
    cells: Array  # [blocks, *indexed sizes]
    hashed: Mapping[int, str]  # the text of each label whose id is a hash, and maybe of others


def with_addresses(addresses: Sequence[Address], cells: Array, type: Type) -> Blocks:
    """The last of two blocks with one address wins."""
    if len(last := {address: row for row, address in enumerate(addresses)}) < len(addresses):
        addresses, cells = list(last), cells[list(last.values())]
    ids, hashed = ids_of(label for address in addresses for label in address)
    return Blocks(np.ascontiguousarray(ids.reshape(-1, len(type.mapped)).T), cells, hashed)


def ids_of(labels: Iterable[str]) -> tuple[Array, dict[int, str]]:
    ids = list(map(label_id, texts := list(labels)))
    hashed = {id: text for id, text in zip(ids, texts, strict=True) if id >= FIRST_HASH}
    return np.array(ids, np.int64), hashed


def from_json(document: Any, type: Type) -> Blocks:
    """Labels with their numbers or blocks; a list of addresses with theirs; or either inside an object."""
    with values.expecting(type):
        if _is_wrapped(document):
            values.require_own_type(document, type)
            document = document.get("cells", document.get("blocks", {}))
        if isinstance(document, dict):
            entries = list(_by_label(document, len(type.mapped)))
        elif not (isinstance(document, list) and all(isinstance(entry, dict) for entry in document)):
            raise ValueError("it is neither an object of labels nor a list of addresses")
        elif type.dimensions and not all("values" in entry for entry in document):
            return _from_cells(document, type)
        else:
            key = "values" if type.dimensions else "value"
            entries = [(_address(entry["address"], type.mapped), entry[key]) for entry in document]
        blocks = _blocks([block for _, block in entries], type)
        return with_addresses([address for address, _ in entries], blocks, type)


def from_literal(text: str, type: Type) -> Blocks:
    """Such as `{a: 1}`, `{{k:a,x:0}: 1}` or `tensor(k{},x[2]):{a: [1, 2]}`. A block may be in hexadecimal."""

    def spelled_out(found: re.Match[str]) -> str:
        with values.expecting(type):
            return (
                f":{values.from_hex(found[1], type).astype(float).ravel().tolist()}" if found[1] else found[0]
            )

    text = values.without_quotes(text.strip())
    if type.dimensions and not re.search(r"\{\s*\{", text):
        text = _HEX_BLOCK.sub(spelled_out, text)
    literal = values.parsed_literal(text, type)
    return with_addresses(literal.addresses, values.numbers_in(literal, type), type)


def from_collection(feature: str, collection: Any, type: Type) -> Blocks:
    """`tensorFromLabels(..)` or `tensorFromWeightedSet(..)`, from the field or query value that it reads.

    Only a query spells a collection as text, `[a b]` or `{a:2,b:3}`. A field's brackets are part of a label.
    """
    function, _, source = feature.partition("(")
    is_text = source.startswith("query(") and isinstance(collection, str)
    brackets = collection[:1] + collection[-1:] if is_text else ""
    with values.expecting(type):
        if function == "tensorFromLabels":
            return _from_labels(_items(collection) if brackets == "[]" else collection, type)
        if brackets == "{}":
            items = _items(collection)
            collection = dict(zip(items[::2], items[1::2], strict=True))
        return _from_weighted_set(collection, type)


def _from_labels(collection: Any, type: Type) -> Blocks:
    """A string or an integer, or a list of them."""
    items = collection.tolist() if isinstance(collection, np.ndarray | np.generic) else collection
    items = items if isinstance(items, list | tuple) else [items]
    addresses: list[Address] = [(str(item),) for item in items if isinstance(item, str | int | np.integer)]
    return with_addresses(addresses, np.ones(len(addresses)), type)


def _from_weighted_set(collection: Any, type: Type) -> Blocks:
    """Weights by label, or a list of items with them."""
    if isinstance(collection, list) and all(isinstance(entry, dict) for entry in collection):
        collection = {entry["item"]: entry["weight"] for entry in collection}
    weights = collection if isinstance(collection, Mapping) else {}
    cells = np.trunc(np.array(list(map(float, weights.values()))))
    return with_addresses([(str(label),) for label in weights], cells, type)


def _items(bracketed: str) -> list[str]:
    return [unquoted(item) if item[0] in "\"'" else item for item in _ITEM.findall(bracketed[1:-1])]


def _is_wrapped(document: Any) -> bool:
    """A label may be "type" or "cells" too, but then it has a number or a block."""
    if not (isinstance(document, dict) and document and document.keys() <= {"type", "cells", "blocks"}):
        return False
    if "type" in document:
        return isinstance(document["type"], str) and values.is_typed_literal(document["type"])
    body = document.get("cells", document.get("blocks"))
    return isinstance(body, dict) or (isinstance(body, list) and all(isinstance(x, dict) for x in body))


def _by_label(nested: dict[Any, Any], depth: int) -> Iterator[tuple[Address, Any]]:
    for label, inner in nested.items():
        if depth == 1:
            yield (str(label),), inner
        elif isinstance(inner, dict):
            yield from (((str(label), *rest), block) for rest, block in _by_label(inner, depth - 1))
        else:
            raise ValueError(f"{label!r} is a label for only one of its mapped dimensions")


def _address(labels: dict[str, Any], names: Sequence[str]) -> Address:
    if labels.keys() != set(names):
        raise ValueError(f"it has a cell at {labels}")
    return tuple(str(labels[name]) for name in names)


def _blocks(blocks: list[Any], type: Type) -> Array:
    dense = Type(type.cell, type.dimensions)
    if not type.dimensions or not any(isinstance(block, str) for block in blocks):
        cells = np.array(blocks, np.float64)
        if blocks and cells.shape[1:] not in (type.shape, (math.prod(type.shape),)):
            raise ValueError(f"its blocks have shape {list(cells.shape[1:])}")
        return values.narrowed(cells.reshape(-1, *type.shape), type)
    if all(isinstance(block, str) and len(block) == len(blocks[0]) for block in blocks):
        return values.from_hex("".join(blocks), type, [len(blocks)])
    return np.stack([values.from_json(block, dense) for block in blocks])


def _from_cells(cells: list[dict[str, Any]], type: Type) -> Blocks:
    """The long form of a mixed tensor. The cells that a block leaves out are 0."""
    rows: dict[Address, int] = {}
    places = []
    for cell in cells:
        address = _address(cell["address"], (*type.mapped, *type.names))
        row = rows.setdefault(address[: len(type.mapped)], len(rows))
        places.append((row, *values.indices_at(cell["address"], type)))
    numbers = values.zeros(type, [len(rows)])
    numbers[tuple(np.transpose(places))] = np.array([cell["value"] for cell in cells], np.float64)
    return with_addresses(list(rows), values.narrowed(numbers, type), type)
