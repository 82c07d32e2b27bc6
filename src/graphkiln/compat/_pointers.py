"""Arrays over memory that a caller gives by its address, and must keep alive."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from graphkiln.errors import InputError


def checked_shape(shape: Sequence[int] | None) -> tuple[int, ...]:
    if not isinstance(shape, Iterable) or not all(
        isinstance(size, Integral) and int(size) >= 0 for size in shape
    ):
        raise InputError(f"a shape is a list of sizes, none of them negative, not {shape!r}")
    return tuple(map(int, shape))


def array_at(address: int | None, dtype: np.dtype[Any], shape: Sequence[int] | None) -> np.ndarray[Any, Any]:
    sizes = checked_shape(shape)
    length = math.prod(sizes) * dtype.itemsize
    if dtype.kind in "OSU":
        raise InputError("strings cannot be given by their address")
    if not length:
        return np.empty(sizes, dtype)
    if not isinstance(address, Integral) or not 0 < int(address) <= sys.maxsize - length:
        raise InputError(f"{address!r} is not the address of {length} bytes")
    return np.frombuffer((ctypes.c_char * length).from_address(int(address)), dtype).reshape(sizes)
