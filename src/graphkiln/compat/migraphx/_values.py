"""Shapes and arguments."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np

from graphkiln.compat._pointers import array_at
from graphkiln.errors import InputError
from graphkiln.signature import Spec

_TYPE_NAMES = "bool half float double uint8 int8 uint16 int16 int32 int64 uint32 uint64 bf16"
_NUMPY_TYPES: dict[str, Any] = {"float": np.float32, "bf16": ml_dtypes.bfloat16}
_DTYPES = {f"{name}_type": np.dtype(_NUMPY_TYPES.get(name, name)) for name in _TYPE_NAMES.split()}
ElementType: Any = IntEnum("type_t", list(_DTYPES), start=0)  # type: ignore[misc]


def dtype_of(type: Any) -> np.dtype[Any]:
    """From a `type_t`, a name such as "float" or "float_type", or a NumPy type."""
    for known, dtype in _DTYPES.items():
        spellings = ElementType[known], known, known.removesuffix("_type"), dtype.name, dtype.type
        if (type.name if isinstance(type, np.dtype) else type) in spellings:
            return dtype
    raise InputError(f"MIGraphX has no element type {type!r}; choose from {', '.join(_DTYPES)}")


@dataclass
class DynamicDimension:
    min: int = 0
    max: int = 0
    optimals: set[int] = field(default_factory=set)

    def is_fixed(self) -> bool:
        return self.min == self.max


class shape:
    type_t = ElementType
    dynamic_dimension = DynamicDimension

    def __init__(
        self,
        type: Any = "float",
        lens: Iterable[int] = (1,),
        strides: Iterable[int] | None = None,
        dyn_dims: Iterable[DynamicDimension] = (),
        permutation: Iterable[int] | None = None,
    ) -> None:
        self._dtype, self._dyn_dims = dtype_of(type), list(dyn_dims)
        self._lens = [x.max for x in self._dyn_dims] or list(lens)
        self._strides = self._dense_strides(permutation) if strides is None else list(strides)
        if len(self._strides) != len(self._lens):
            raise InputError(f"the strides {self._strides} do not match the lens {self._lens}")

    def type(self) -> Any:
        return ElementType[self.type_string()]

    def type_string(self) -> str:
        return next(name for name, dtype in _DTYPES.items() if dtype == self._dtype)

    def type_size(self) -> int:
        return self._dtype.itemsize

    def lens(self) -> list[int]:
        if self.dynamic():
            raise InputError(f"a dynamic shape has dyn_dims() and no lens(): {self}")
        return list(self._lens)

    def strides(self) -> list[int]:
        return list(self._strides)

    def dyn_dims(self) -> list[DynamicDimension]:
        return list(self._dyn_dims)

    def ndim(self) -> int:
        return len(self._lens)

    def elements(self) -> int:
        return math.prod(self.lens())

    def bytes(self) -> int:
        span = 1 + sum((size - 1) * stride for size, stride in zip(self._lens, self._strides, strict=True))
        return span * self.type_size() if all(self._lens) else 0

    def dynamic(self) -> bool:
        return bool(self._dyn_dims)

    def packed(self) -> bool:
        return not self.dynamic() and self.bytes() == self.elements() * self.type_size()

    def transposed(self) -> bool:
        axes = zip(self._lens, self._strides, strict=True)
        steps = [stride for size, stride in axes if size > 1 and stride]
        return steps != sorted(steps, reverse=True)

    def broadcasted(self) -> bool:
        return 0 in self._strides

    def standard(self) -> bool:
        return self.packed() and not self.transposed()

    def scalar(self) -> bool:
        return not any(self._strides)

    def _dense_strides(self, permutation: Iterable[int] | None) -> list[int]:
        """`permutation` lists the axes from the outermost in memory to the innermost."""
        axes = list(range(len(self._lens)))
        order = axes if permutation is None else list(permutation)
        if sorted(order) != axes:
            raise InputError(f"{order} is not a permutation of the axes of {self._lens}")
        return [math.prod(self._lens[inner] for inner in order[order.index(axis) + 1 :]) for axis in axes]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and vars(self) == vars(other)

    def __repr__(self) -> str:
        parts: list[Sequence[Any]] = [self._dyn_dims] if self.dynamic() else [self._lens, self._strides]
        return ", ".join([self.type_string(), *(f"{{{', '.join(map(str, part))}}}" for part in parts)])


def shape_of(spec: Spec) -> shape:
    ranges = [(size, size) if isinstance(size, int) else (0, sys.maxsize) for size in spec.shape or ()]
    return shape_with(spec.dtype, [DynamicDimension(*ends) for ends in ranges])


def shape_with(dtype: np.dtype[Any], axes: Sequence[DynamicDimension]) -> shape:
    """MIGraphX has no rank 0: its scalar has one element and a stride of 0."""
    if not axes:
        return shape(dtype, [1], [0])
    if all(axis.is_fixed() for axis in axes):
        return shape(dtype, [axis.min for axis in axes])
    return shape(dtype, dyn_dims=axes)


class argument(np.ndarray[Any, Any]):
    """It is an array, since that gives it the buffer protocol. It shares the memory that it is made from."""

    def __new__(cls, data: Any) -> argument:
        return np.asarray(data).view(cls)

    def get_shape(self) -> shape:
        if not (self.ndim and self.size):
            return shape_of(Spec(self.dtype.name, self.shape))
        return shape(self.dtype, self.shape, [stride // self.itemsize for stride in self.strides])

    def tolist(self) -> list[Any]:
        return np.asarray(self).ravel().tolist()

    def data_ptr(self) -> int:
        return self.ctypes.data

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, argument):
            return self.dtype == other.dtype and np.array_equal(np.asarray(self), np.asarray(other))
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return not self == other if isinstance(other, argument) else np.asarray(self) != other


def generate_argument(s: shape, seed: int = 0) -> argument:
    """Floats are between -1 and 1. Integers are 0 or 1, which suits most indices and masks."""
    random, dtype = np.random.default_rng(seed), dtype_of(s.type())
    values = random.uniform(-1, 1, s.lens()) if "float" in dtype.name else random.integers(0, 2, s.lens())
    return _laid_out(s, values.astype(dtype))


def argument_from_pointer(shape: shape, address: int) -> argument:
    """Over host memory, which the caller must keep alive."""
    if any(stride < 0 for stride in shape.strides()):
        raise InputError(f"a stride cannot be negative: {shape}")
    size = shape.type_size()
    memory = array_at(address, dtype_of(shape.type()), [shape.bytes() // size])
    return argument(np.ndarray(shape.lens(), memory.dtype, memory, 0, [x * size for x in shape.strides()]))


def fill_argument(s: shape, value: float) -> argument:
    return _laid_out(s, np.full(s.lens(), value, dtype_of(s.type())))


def create_argument(s: shape, values: Sequence[float]) -> argument:
    if len(values) != s.elements():
        raise InputError(f"{len(values)} values do not fill the shape {s}")
    return _laid_out(s, np.array(values, dtype_of(s.type())).reshape(s.lens()))


def _laid_out(s: shape, array: Any) -> argument:
    """With its axes in memory in the shape's order."""
    if not s.transposed():
        return argument(array)
    order = np.argsort(np.negative(s.strides()), kind="stable")
    return argument(array.transpose(order).copy().transpose(np.argsort(order)))
