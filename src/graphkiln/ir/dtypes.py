"""Element types. Their names are NumPy's, or those of `ml_dtypes`."""

from __future__ import annotations

import importlib
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np


class DType(Enum):
    BOOL = "bool", "bool", 8
    INT2 = "int2", "signed", 2
    INT4 = "int4", "signed", 4
    INT8 = "int8", "signed", 8
    INT16 = "int16", "signed", 16
    INT32 = "int32", "signed", 32
    INT64 = "int64", "signed", 64
    UINT2 = "uint2", "unsigned", 2
    UINT4 = "uint4", "unsigned", 4
    UINT8 = "uint8", "unsigned", 8
    UINT16 = "uint16", "unsigned", 16
    UINT32 = "uint32", "unsigned", 32
    UINT64 = "uint64", "unsigned", 64
    FLOAT4_E2M1 = "float4_e2m1fn", "float", 4
    FLOAT6_E2M3 = "float6_e2m3fn", "float", 6
    FLOAT6_E3M2 = "float6_e3m2fn", "float", 6
    FLOAT8_E4M3FN = "float8_e4m3fn", "float", 8
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz", "float", 8
    FLOAT8_E5M2 = "float8_e5m2", "float", 8
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz", "float", 8
    FLOAT8_E8M0 = "float8_e8m0fnu", "float", 8
    BFLOAT16 = "bfloat16", "float", 16
    FLOAT16 = "float16", "float", 16
    FLOAT32 = "float32", "float", 32
    FLOAT64 = "float64", "float", 64
    COMPLEX64 = "complex64", "complex", 64
    COMPLEX128 = "complex128", "complex", 128
    STRING = "object", "string", 64

    def __init__(self, numpy_name: str, kind: str, bits: int) -> None:
        self.numpy_name, self.kind, self.bits = numpy_name, kind, bits
        self.is_float = kind == "float"
        self.is_integer = kind in ("signed", "unsigned")
        self.itemsize = -(-bits // 8)  # in an array, types narrower than a byte take a whole one

    def __str__(self) -> str:
        return "string" if self is DType.STRING else self.numpy_name

    __repr__ = __str__
    __hash__ = object.__hash__

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.numpy_name not in np.sctypeDict:
            importlib.import_module("ml_dtypes")  # registers its names with NumPy, and is slow to import
        return np.dtype(self.numpy_name)

    @property
    def wide(self) -> DType:
        """The type that arithmetic on this one is carried out in."""
        return DType.FLOAT32 if self.is_float and self.bits < 32 else self

    @property
    def extremes(self) -> tuple[Any, Any]:
        """The identities of max and min."""
        if self.is_integer:
            lowest = -(2 ** (self.bits - 1)) if self.kind == "signed" else 0
            return lowest, lowest + 2**self.bits - 1
        return (False, True) if self is DType.BOOL else (-np.inf, np.inf)

    @staticmethod
    def of(dtype: np.typing.DTypeLike) -> DType:
        dtype = np.dtype(dtype)
        if dtype.kind in "OSUT":
            return DType.STRING
        if dtype.type not in _BY_NUMPY:
            _BY_NUMPY[dtype.type] = _BY_NAME[dtype.name]
        return _BY_NUMPY[dtype.type]


_BY_NAME = {dtype.numpy_name: dtype for dtype in DType}
_BY_NUMPY: dict[type, DType] = {}  # NumPy is slow to work out a name
