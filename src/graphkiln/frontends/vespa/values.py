"""Reads the values of tensors, from Vespa's JSON forms and from its literal form."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lz4.frame
import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.language import syntax
from graphkiln.frontends.vespa.language.parser import parse_text
from graphkiln.frontends.vespa.language.types import CELLS, MAX_LITERAL_CELLS, SCALAR, Type
from graphkiln.frontends.vespa.named import stored
from graphkiln.frontends.vespa.profiles.paths import noted
from graphkiln.ir import Array
from graphkiln.ops import Builder
from graphkiln.support.files import unreadable

MAX_UNPACKED_BYTES = 2**31

_CHUNK_BYTES = 2**20
_BYTES_FOR_A_LABEL = 128  # ample for a cell's value, or for its index along a dimension, however indented


def read_json(path: Path, type: Type | None = None) -> Any:
    """A packed file may unpack to no more than a tensor of `type` could need."""
    try:
        is_packed = noted(path).suffix.lower() == ".lz4"
        return json.loads(_unpacked(path, _longest_json(type)) if is_packed else path.read_bytes())
    except (OSError, ValueError, RuntimeError, EOFError, MemoryError) as error:
        raise unreadable(f"{path} as JSON", error) from None


@contextmanager
def expecting(type: Type) -> Iterator[None]:
    """Turns the errors that malformed JSON causes into one that says what was expected."""
    try:
        yield
    except KeyError as error:
        raise ModelError(f"expected {type}, but a cell has no {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ModelError(f"expected {type}, but {error}") from None


def require_own_type(document: dict[str, Any], type: Type) -> None:
    if "type" in document and Type.parse(document["type"]) != type:
        raise ValueError(f"its type is {document['type']}")


def from_json(document: Any, type: Type) -> Array:
    """Values, nested, flat or in hexadecimal; cells with their addresses; or either inside an object."""
    with expecting(type):
        if isinstance(document, dict):
            require_own_type(document, type)
            if "values" not in document and "cells" not in document:
                raise ValueError('it has neither "values" nor "cells"')
            document = document.get("values", document.get("cells"))
        if isinstance(document, str) and type != SCALAR:
            return from_hex(document, type)
        if isinstance(document, list) and all(isinstance(cell, dict) for cell in document):
            return _from_cells(document, type)
        return _from_values(document, type)


def from_literal(text: str, type: Type) -> Array:
    """A number, a string in quotes, or a tensor such as `[1, 2]`, `{{x:0}: 1}` or `tensor(x[2]):[1, 2]`."""
    written = text.strip()
    text = without_quotes(written)
    if type == SCALAR:
        try:
            return np.array(float({"true": "1", "false": "0"}.get(text, text)))
        except ValueError:
            if text == written:
                raise ModelError(f"expected a number, not {text[:40]!r}") from None
            return np.array(syntax.string_value(text))
    if re.fullmatch(r"[0-9A-Fa-f]+", text):
        return from_json(text, type)
    return numbers_in(parsed_literal(text, type), type)


def without_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "\"'" else text


def parsed_literal(text: str, type: Type) -> syntax.Cells:
    literal = parse_text(text if is_typed_literal(text) else f"{type}:{text}", "its value")
    if not isinstance(literal, syntax.Cells) or literal.type.all_dimensions != type.all_dimensions:
        raise ModelError(f"expected a literal {type}")
    return literal


def numbers_in(literal: syntax.Cells, type: Type) -> Array:
    """With a leading axis of blocks, if it is mapped."""
    cells = zeros(type, [len(literal.addresses)] if type.mapped else [])
    for position, cell in literal.cells.items():
        if not isinstance(cell, syntax.Literal):
            raise cell.at.error("expected a number")
        cells.flat[position] = cell.value
    return narrowed(cells, type)


def is_typed_literal(text: str) -> bool:
    return bool(re.match(r"\s*tensor\s*[<(]", text))


def _longest_json(type: Type | None) -> int:
    if type is None or type.mapped:
        return MAX_UNPACKED_BYTES
    cell = (2 + len(type.dimensions)) * _BYTES_FOR_A_LABEL + len(str(type))
    return min(_CHUNK_BYTES + cell * math.prod(type.shape), MAX_UNPACKED_BYTES)


def _unpacked(path: Path, limit: int) -> bytes:
    """It is measured first, so that refusing it takes no memory."""
    with lz4.frame.open(path) as stream:
        while stream.read(_CHUNK_BYTES):
            if stream.tell() > limit:
                raise ValueError(f"it unpacks to more than the limit of {limit} bytes")
        stream.seek(0)
        return stream.read()


def _from_values(values: Any, type: Type) -> Array:
    """Vespa writes NaN as null, which NumPy reads so."""
    cells = values if isinstance(values, np.ndarray) else np.array(values, object)
    if cells.dtype == object and any(isinstance(cell, list) for cell in cells.reshape(-1)):
        raise ValueError("its rows differ in length")
    if cells.shape not in (type.shape, (math.prod(type.shape),)):
        raise ValueError(f"its values have shape {list(cells.shape)}")
    return narrowed(cells.reshape(type.shape), type)


def _from_cells(cells: list[dict[str, Any]], type: Type) -> Array:
    array = zeros(type)
    for cell in cells:
        if len(address := cell["address"]) != len(type.names):
            raise ValueError(f"it has a cell at {address}")
        array[indices_at(address, type)] = math.nan if cell["value"] is None else float(cell["value"])
    return narrowed(array, type)


def indices_at(address: dict[str, Any], type: Type) -> tuple[int, ...]:
    labels = [float(address[name]) for name in type.names]
    if not all(x.is_integer() and 0 <= x < size for x, size in zip(labels, type.shape, strict=True)):
        raise ValueError(f"it has a cell at {address}")
    return tuple(map(int, labels))


def from_hex(digits: str, type: Type, outer: Sequence[int] = ()) -> Array:
    """The length tells which cell type the digits are in. Any will do, but int8 cells take only their own."""
    shape, allowed = (*outer, *type.shape), ["int8"] if type.cell == "int8" else reversed(CELLS)
    cells = {2 * CELLS[cell].itemsize * math.prod(shape): CELLS[cell] for cell in allowed}
    if len(digits) not in cells:
        found, *needed = (length // math.prod(outer) for length in (len(digits), *cells))
        raise ValueError(f"it has {found} hexadecimal digits, not {' or '.join(map(str, needed))}")
    dtype = cells[len(digits)]
    bits = np.frombuffer(bytes.fromhex(digits), f">u{dtype.itemsize}").astype(f"u{dtype.itemsize}")
    return narrowed(bits.view(dtype.numpy).reshape(shape), type)


def zeros(type: Type, outer: Sequence[int] = ()) -> Array:
    if math.prod(shape := (*outer, *type.shape)) > MAX_LITERAL_CELLS:
        raise ModelError(f"{type} is past the limit of {MAX_LITERAL_CELLS} cells for a list of cells")
    return np.zeros(shape)


def narrowed(numbers: Array, type: Type) -> Array:
    """As cells of this type, converted just as a program would convert them."""
    if numbers.dtype == type.dtype.numpy:
        return numbers
    if numbers.dtype.kind in "cmM":
        raise ValueError(f"its cells are {numbers.dtype}")
    numbers = numbers.astype(np.float64, copy=False)
    if type.cell in ("double", "float"):  # NumPy rounds these alike, and a log has one for every hit
        with np.errstate(over="ignore"):
            return numbers.astype(type.dtype.numpy, copy=False)
    g = Builder()
    cells = g.cast(stored(g, g.constant(numbers), type.cell), type.dtype).data
    assert cells is not None, "a result no larger than its operand is always folded"
    return cells
