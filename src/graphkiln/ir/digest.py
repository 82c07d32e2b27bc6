"""A digest of all that a module means, which is the same in every process."""

from __future__ import annotations

import dataclasses
import hashlib
from enum import Enum

import numpy as np

from graphkiln.ir.dims import Call, Polynomial, Symbol
from graphkiln.ir.graph import Value
from graphkiln.ir.module import Module
from graphkiln.support.arrays import pieces_of


def module_digest(module: Module) -> str | None:
    """None if it holds something whose meaning cannot be read off it, such as a Python function."""
    digest = _Digest()
    try:
        digest.add(module)
    except _Unreadable:
        return None
    return digest.total.hexdigest()


class _Unreadable(Exception):
    pass


class _Digest:
    """Values and symbols are equal only to themselves, so each gets a number when it is first seen."""

    def __init__(self) -> None:
        self.total = hashlib.sha256()
        self._numbers: dict[Value | Symbol, int] = {}

    def add(self, thing: object) -> None:
        self.total.update(f"{type(thing).__module__}.{type(thing).__qualname__}(".encode())
        if thing is None or isinstance(thing, int | str | bytes | Enum):
            self.total.update(ascii(thing).encode())
        elif isinstance(thing, np.ndarray | np.generic | float | complex):
            self._add_array(np.asarray(thing))
        else:
            for part in self._parts(thing):
                self.add(part)
        self.total.update(b")")

    def _add_array(self, array: np.ndarray) -> None:
        if array.dtype.hasobject:
            raise _Unreadable
        self.total.update(f"{array.dtype!r}{array.shape}".encode())
        for piece in pieces_of(array):
            self.total.update(piece.data)

    def _parts(self, thing: object) -> tuple[object, ...] | list[object]:
        if isinstance(thing, Value | Symbol):
            if thing in self._numbers:
                return [self._numbers[thing]]
            self._numbers[thing] = len(self._numbers)
        match thing:
            case tuple() | list():
                return thing
            case dict():
                return list(thing.items())
            case Value():
                return thing.name, thing.type
            case Symbol():
                return thing.name, thing.low, thing.high, thing.late, thing.steady
            case Call():
                return thing.function.__name__, thing.a, thing.b
            case Polynomial():
                return list(thing.terms.items())
        if not dataclasses.is_dataclass(thing):
            raise _Unreadable
        return [getattr(thing, field.name) for field in dataclasses.fields(thing)]
