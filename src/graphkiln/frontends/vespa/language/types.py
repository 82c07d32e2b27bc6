"""Vespa's types: a cell type and a set of named dimensions."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphkiln.errors import ModelError
from graphkiln.ir import DType

CELLS = {"double": DType.FLOAT64, "float": DType.FLOAT32, "bfloat16": DType.BFLOAT16, "int8": DType.INT8}
MAX_RANK = 24
MAX_CELLS = 2**40
MAX_LITERAL_CELLS = 2**24

Dimensions: TypeAlias = Sequence[tuple[str, int | None]]  # a mapped one has no size

_TYPE = re.compile(r"tensor\s*(?:<\s*(\w+)\s*>\s*)?\((.*)\)", re.DOTALL)
_DIMENSION = re.compile(r"\s*([\w@$]+)\s*(?:\[\s*(\d{0,18})\s*\]|(\{\s*\}))\s*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Type:
    """Build one with `Type.of`, which sorts and checks the dimensions.

    `dimensions`, `sizes`, `names` and `shape` are of the indexed ones, and so describe one dense block.
    """

    cell: str = "double"
    dimensions: tuple[tuple[str, int], ...] = ()
    mapped: tuple[str, ...] = ()

    @staticmethod
    def of(cell: str, dimensions: Iterable[tuple[str, int | None]]) -> Type:
        ordered = sorted(dimensions, key=lambda pair: pair[0])
        if not ordered:
            return SCALAR
        indexed = tuple((name, size) for name, size in ordered if size is not None)
        type = Type(cell, indexed, tuple(name for name, size in ordered if size is None))
        if len(dict(ordered)) < len(ordered):
            raise ModelError(f"{type} has a dimension twice")
        if min(type.shape, default=1) < 1:
            raise ModelError(f"{type} has an empty dimension")
        if len(ordered) > MAX_RANK or math.prod(type.shape) > MAX_CELLS:
            raise ModelError(f"{type} is past the limit of {MAX_RANK} dimensions and 2^40 cells")
        return type

    @staticmethod
    def parse(text: str) -> Type:
        return SCALAR if text.strip() == "double" else Type.of(*written_dimensions(text))

    @property
    def all_dimensions(self) -> Dimensions:
        return sorted([*self.dimensions, *((name, None) for name in self.mapped)], key=lambda pair: pair[0])

    @property
    def all_names(self) -> list[str]:
        return sorted([*self.names, *self.mapped])

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.dimensions)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.dimensions)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.dimensions)

    @property
    def dtype(self) -> DType:
        return CELLS[self.cell]

    def without(self, names: Sequence[str]) -> Type:
        self.require(names)
        return Type.of(self.cell, (pair for pair in self.all_dimensions if pair[0] not in names))

    def require(self, names: Sequence[str]) -> None:
        for position, name in enumerate(names):
            if name not in self.all_names:
                raise ModelError(f"{self} has no dimension {name!r}")
            if name in names[:position]:
                raise ModelError(f"dimension {name!r} is named twice")

    def __str__(self) -> str:
        if not (self.dimensions or self.mapped):
            return "double"
        cell = "" if self.cell == "double" else f"<{self.cell}>"
        written = (name + ("{}" if size is None else f"[{size}]") for name, size in self.all_dimensions)
        return f"tensor{cell}({','.join(written)})"


SCALAR = Type()


def joined(*types: Type) -> Type:
    """The result of a map or a join. Its cells are at least floats, and a scalar does not widen them."""
    sizes: dict[str, int | None] = {}
    for type in types:
        for name, size in type.all_dimensions:
            if (known := sizes.setdefault(name, size)) != size:
                first = "is mapped" if known is None else f"has size {known}"
                raise ModelError(
                    f"dimension {name!r} {first} in one operand, and {size or 'is mapped'} in {type}"
                )
    is_double = any(type.cell == "double" and type != SCALAR for type in types)
    return Type.of("double" if is_double else "float", sizes.items())


def cell_named(name: str) -> str:
    if name not in CELLS:
        raise ModelError(f"unknown cell type {name!r}; choose from {', '.join(CELLS)}")
    return name


def written_dimensions(text: str) -> tuple[str, Dimensions]:
    """The cell type and the dimensions of a tensor type, in the order that they are written."""
    whole = _TYPE.fullmatch(text.strip())
    parts = [_DIMENSION.fullmatch(part) for part in whole[2].split(",")] if whole and whole[2].strip() else []
    matches = [part for part in parts if part]
    if not whole or len(matches) < len(parts):
        raise ModelError(f"{text!r} is not a type such as double or tensor<float>(x[3],y[4])")
    for name, size, mapped in (match.groups() for match in matches):
        if not (size or mapped):
            raise ModelError(f"dimension {name!r} of {text} needs a size")
    return cell_named(whole[1] or "double"), [
        (match[1], int(match[2]) if match[2] else None) for match in matches
    ]
