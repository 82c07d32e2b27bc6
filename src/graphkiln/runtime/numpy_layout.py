"""Native code reads NumPy's arrays and makes new ones. This checks that they are laid out as it expects."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.runtime import system
from graphkiln.runtime.abi import CONTIGUOUS_AND_ALIGNED, DTYPE_BYTE_ORDER, Array

_ARRAY_TYPE, _NEW_FROM_DESCR = 2, 94  # places in NumPy's table of C functions and types


@cache
def array_constructor() -> int:
    """The address of `PyArray_NewFromDescr`."""
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    table = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(system.NUMPY_CORE._ARRAY_API, None)
    plain = np.zeros((3, 5), np.float32)
    samples = plain, plain.astype(">i2")[None, :, ::2], np.frombuffer(bytes(9), np.float64, offset=1)
    if table[_ARRAY_TYPE] != id(np.ndarray) or not all(all(_checks(sample)) for sample in samples):
        raise GraphkilnError(
            f"NumPy {np.__version__} does not lay out its arrays as this release of graphkiln expects; "
            "upgrade graphkiln, or install an older NumPy"
        )
    return table[_NEW_FROM_DESCR]


def _checks(array: np.ndarray[Any, Any]) -> Iterator[bool]:
    """Stop at the first that fails: the last ones follow pointers, which the others vouch for."""

    def read(owner: object, offset: int, kind: Any = ctypes.c_int64) -> Any:
        return kind.from_address(id(owner) + object.__basicsize__ + offset).value

    yield read(array, 8 * Array.TYPE) == id(np.ndarray)
    yield read(array, 8 * Array.DATA) == array.ctypes.data
    yield read(array, 8 * Array.RANK, ctypes.c_int) == array.ndim
    yield read(array, 8 * Array.BASE) == (0 if array.base is None else id(array.base))
    yield read(array, 8 * Array.DTYPE) == id(array.dtype)
    is_plain = read(array, 8 * Array.FLAGS, ctypes.c_int) & CONTIGUOUS_AND_ALIGNED == CONTIGUOUS_AND_ALIGNED
    yield is_plain == (array.flags.c_contiguous and array.flags.aligned)
    yield read(array.dtype, 0) == id(array.dtype.type)
    yield read(array.dtype, DTYPE_BYTE_ORDER, ctypes.c_char) == array.dtype.byteorder.encode()
    for field, expected in (Array.SHAPE, array.shape), (Array.STRIDES, array.strides):
        yield (address := read(array, 8 * field)) != 0
        yield tuple((ctypes.c_int64 * array.ndim).from_address(address)) == expected
