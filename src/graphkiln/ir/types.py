"""The types of values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from graphkiln.ir.dims import Dim, Shape, product
from graphkiln.ir.dtypes import DType


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class UnrankedType:
    """An output whose very rank may differ between runs. No operator takes one."""

    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype}[...]"


@dataclass(frozen=True)
class MapType:
    """A `dict` at run time."""

    key: DType
    value: DType

    def __str__(self) -> str:
        return f"map<{self.key}, {self.value}>"


@dataclass(frozen=True)
class SequenceType:
    """A `list` of tensors or maps at run time.

    `shape` holds what all the tensors share: None for a size that varies, or if even the rank does.
    """

    element: DType | MapType
    shape: tuple[Dim | None, ...] | None = None
    is_empty: bool = False  # then the first tensor to be added decides the shape

    def __str__(self) -> str:
        return f"sequence<{self.element}{'' if self.shape is None else list(self.shape)}>"


@dataclass(frozen=True)
class OptionalType:
    """Its element, or None, at run time."""

    element: TensorType | SequenceType

    def __str__(self) -> str:
        return f"optional<{self.element}>"


Type: TypeAlias = TensorType | UnrankedType | SequenceType | OptionalType | MapType
