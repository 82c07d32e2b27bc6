"""Gives an input's elements the model's type, or raises if that would change one."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

_EXACT_INTEGERS = 2**53  # float64 holds every integer up to this


def as_array(value: Any) -> Array:
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        value = value.detach()
        if value.dtype == torch.bfloat16:  # NumPy has no such type of its own
            import ml_dtypes

            return np.asarray(value.view(torch.int16)).view(ml_dtypes.bfloat16)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):  # neither way copies
        return np.from_dlpack(value)
    return np.asarray(value)


def convert(value: Any, array: Array, dtype: np.dtype[Any]) -> Array:
    """`array` is `as_array(value)`, and its type must convert safely.

    Python's numbers have no width: they are rounded to a float type, and need only fit. But integers that
    NumPy calls safe to convert, as it does int64 to float64, must really stay exact.
    """
    if dtype.kind == "O":
        items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
        if not all(isinstance(item, str) for item in items):
            raise TypeError("holds something other than strings")
        return np.array(items, object).reshape(array.shape)
    has_width = hasattr(value, "dtype") or hasattr(value, "__dlpack__")
    if array.dtype == dtype:
        return array
    is_safe = np.can_cast(array.dtype, dtype, "safe")
    if not is_safe and (has_width or array.dtype.kind not in "biuf"):
        raise TypeError(
            f"is {array.dtype}, which does not convert safely; use .astype({dtype.name!r}) if it may"
        )
    with np.errstate(all="ignore"):
        if not is_safe and (dtype.kind in "fc" or "float" in dtype.name):
            return _rounded(array, dtype)
        if not is_safe and array.dtype.kind == "f":
            return _whole(value, array, dtype)
        converted = array.astype(dtype)
        if array.dtype.kind in "biu" and not (is_safe and _is_surely_exact(array.dtype, dtype)):
            _check_integers(array, converted)
    return converted


def _is_surely_exact(integer: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    """Of a conversion that NumPy calls safe, as it does int64 to float64, and int8 to float8."""
    return dtype.kind in "iu" or (integer.itemsize < 8 and dtype.itemsize > 1)


def _check_integers(given: Array, converted: Array) -> None:
    """`==` compares in float64, so Python, which is exact, compares those that are too long for that."""
    wide = converted.real.astype(np.float64)
    same = np.array(wide == given)
    is_long = np.abs(wide) >= _EXACT_INTEGERS
    same[is_long] &= converted.real[is_long].astype(object) == given[is_long].astype(object)
    _require(same, given, converted.dtype)


def _rounded(numbers: Array, dtype: np.dtype[Any]) -> Array:
    converted = numbers.astype(dtype)
    _require(np.array(np.isfinite(converted) == np.isfinite(numbers)), numbers, dtype)
    return converted


def _whole(value: Any, floats: Array, dtype: np.dtype[Any]) -> Array:
    """NumPy has made `floats` of all of `value`, so only `value` still has the digits of long integers."""
    if dtype.kind in "iu" and (np.abs(floats) >= _EXACT_INTEGERS).any():
        items, limits = np.asarray(value, object), np.iinfo(dtype)
        fits = (floats == np.rint(floats)) & (items >= limits.min) & (items <= limits.max)
        _require(np.array(fits), items, dtype)
        return items.astype(dtype)
    converted = floats.astype(dtype)
    _require(np.array(converted == floats), floats, dtype)
    return converted


def _require(same: Array, given: Array, dtype: np.dtype[Any]) -> None:
    if not same.all():
        raise ValueError(f"holds {given[~same].flat[0]}, which {dtype} cannot")
