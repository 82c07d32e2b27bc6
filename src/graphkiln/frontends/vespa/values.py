"""Reads the values of tensors, from Vespa's JSON forms and from its literal form."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from types import NoneType
from typing import Any

import lz4.frame
import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.functions import MAX_LITERAL_CELLS
from graphkiln.frontends.vespa.language import syntax
from graphkiln.frontends.vespa.language.parser import parse_text
from graphkiln.frontends.vespa.language.types import SCALAR, Type
from graphkiln.frontends.vespa.named import stored
from graphkiln.frontends.vespa.profiles.paths import noted
from graphkiln.ir import Array, DType
from graphkiln.ops import Builder
from graphkiln.support.files import unreadable

MAX_UNPACKED_BYTES = 2**31

_HEX_CELLS = {"double": ">u8", "float": ">u4", "bfloat16": ">u2", "int8": "u1"}
_CHUNK_BYTES = 2**20
_BYTES_FOR_A_LABEL = 128  # ample for a cell's value, or for its index along a dimension, however indented


def read_json(path: Path, type: Type | None = None) -> Any:
    """A packed file may unpack to no more than a tensor of `type` could need."""
    try:
        is_packed = noted(path).suffix.lower() == ".lz4"
        return json.loads(_unpacked(path, _longest_json(type)) if is_packed else path.read_bytes())
    except (OSError, ValueError, RuntimeError, EOFError, MemoryError) as error:
        raise unreadable(f"{path} as JSON", error) from None


def from_json(document: Any, type: Type) -> Array:
    """Values, nested, flat or in hexadecimal; cells with their addresses; or either inside an object."""
    try:
        if isinstance(document, dict):
            if "type" in document and Type.parse(document["type"]) != type:
                raise ValueError(f"its type is {document['type']}")
            if "values" not in document and "cells" not in document:
                raise ValueError('it has neither "values" nor "cells"')
            document = document.get("values", document.get("cells"))
        if isinstance(document, str) and type != SCALAR:
            return _from_hex(document, type)
        if isinstance(document, list) and all(isinstance(cell, dict) for cell in document):
            return _from_cells(document, type)
        return _from_values(document, type)
    except KeyError as error:
        raise ModelError(f"expected {type}, but a cell has no {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ModelError(f"expected {type}, but {error}") from None


def from_literal(text: str, type: Type) -> Array:
    """A number, a string in quotes, or a tensor such as `[1, 2]`, `{{x:0}: 1}` or `tensor(x[2]):[1, 2]`."""
    text = text.strip()
    if is_quoted := len(text) > 1 and text[0] == text[-1] in "\"'":
        text = text[1:-1]
    if type == SCALAR:
        try:
            return np.array(float({"true": "1", "false": "0"}.get(text, text)))
        except ValueError:
            if not is_quoted:
                raise ModelError(f"expected a number, not {text[:40]!r}") from None
            return np.array(syntax.string_value(text))
    if re.fullmatch(r"[0-9A-Fa-f]+", text):
        return from_json(text, type)
    literal = parse_text(text if is_typed_literal(text) else f"{type}:{text}", "its value")
    if not isinstance(literal, syntax.Cells) or literal.type.dimensions != type.dimensions:
        raise ModelError(f"expected a literal {type}")
    cells = _zeros(type)
    for position, cell in literal.cells.items():
        if not isinstance(cell, syntax.Literal):
            raise cell.at.error("expected a number")
        cells.flat[position] = cell.value
    return _narrowed(cells, type)


def is_typed_literal(text: str) -> bool:
    return bool(re.match(r"\s*tensor\s*[<(]", text))


def _longest_json(type: Type | None) -> int:
    if type is None:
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
    cells = values if isinstance(values, np.ndarray) else np.array(values, object)
    if cells.dtype == object:
        kinds = {cell.__class__ for cell in cells.reshape(-1)}
        if list in kinds or NoneType in kinds:
            raise ValueError("its rows differ in length" if list in kinds else "it holds null")
    if cells.shape not in (type.shape, (math.prod(type.shape),)):
        raise ValueError(f"its values have shape {list(cells.shape)}")
    return _narrowed(cells.astype(np.float64).reshape(type.shape), type)


def _from_cells(cells: list[dict[str, Any]], type: Type) -> Array:
    array = _zeros(type)
    for cell in cells:
        address = cell["address"]
        labels = [float(address[name]) for name in type.names]
        is_inside = all(x.is_integer() and 0 <= x < size for x, size in zip(labels, type.shape, strict=True))
        if len(address) != len(labels) or not is_inside:
            raise ValueError(f"it has a cell at {address}")
        if cell["value"] is None:
            raise ValueError(f"it holds null at {address}")
        array[tuple(map(int, labels))] = float(cell["value"])
    return _narrowed(array, type)


def _from_hex(digits: str, type: Type) -> Array:
    bits = np.dtype(_HEX_CELLS[type.cell])
    if len(digits) != (needed := 2 * bits.itemsize * math.prod(type.shape)):
        raise ValueError(f"it has {len(digits)} hexadecimal digits, not {needed}")
    cells = np.frombuffer(bytes.fromhex(digits), bits).astype(bits.newbyteorder("="))
    return cells.view(type.dtype.numpy).reshape(type.shape)


def _zeros(type: Type) -> Array:
    if math.prod(type.shape) > MAX_LITERAL_CELLS:
        raise ModelError(f"{type} is past the limit of {MAX_LITERAL_CELLS} cells for a list of cells")
    return np.zeros(type.shape)


def _narrowed(numbers: Array, type: Type) -> Array:
    """Doubles as cells of this type, converted just as a program would convert them."""
    g = Builder()
    cells = g.cast(stored(g, g.constant(numbers, DType.FLOAT64), type.cell), type.dtype).data
    assert cells is not None, "a result no larger than its operand is always folded"
    return cells
