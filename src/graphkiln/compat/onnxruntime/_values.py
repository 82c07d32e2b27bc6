"""`OrtValue`: a handle on a NumPy array, or on a list, a dict or None for ONNX's other kinds of value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.compat._pointers import checked_shape
from graphkiln.compat.onnxruntime._descriptions import tensor_type
from graphkiln.compat.onnxruntime._devices import require_cpu
from graphkiln.errors import InputError
from graphkiln.runtime.elements import Array
from graphkiln.support.text import type_of


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type, or ONNX's number for a type."""
    if isinstance(element_type, int):
        from graphkiln.frontends.onnx import tensors  # slow to import

        if (found := tensors.element_type(element_type)).bits < 8:
            raise InputError(f"{found} cannot be given as packed bytes; use an array of ml_dtypes' type")
        return np.dtype(found.numpy)
    try:
        return np.dtype("no type" if element_type is None else element_type)
    except TypeError:
        raise InputError(f"{element_type!r} is neither a NumPy type nor ONNX's number for a type") from None


def contents(value: OrtValue) -> Any:
    if not isinstance(value, OrtValue):
        raise InputError(f"this takes an OrtValue, not a {type(value).__name__}; see ortvalue_from_numpy")
    return value._contents


class OrtValue:
    def __init__(self, contents: Any) -> None:
        self._contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """It shares the memory of a contiguous array."""
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The same bits, as another type."""
        array, dtype = np.asarray(data, order="C"), dtype_of(onnx_element_type)
        if array.itemsize != dtype.itemsize or array.dtype.hasobject or dtype.hasobject:
            raise InputError(f"an array of {array.dtype} cannot be read as {dtype}")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> OrtValue:
        require_cpu(device_type)
        try:
            return cls(np.zeros(checked_shape(shape), dtype_of(element_type)))
        except (MemoryError, ValueError):
            raise InputError(f"out of memory: a tensor of shape {shape} cannot be allocated") from None

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        try:
            return cls.ortvalue_from_numpy(np.from_dlpack(data))
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"this takes a tensor in host memory that has __dlpack__: {error}") from None

    def numpy(self) -> Array:
        if not self.is_tensor():
            raise InputError(f"this OrtValue holds a {type(self._contents).__name__}, not a tensor")
        return self._contents

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if isinstance(self._contents, list) and self._contents:
            return f"seq({OrtValue(self._contents[0]).data_type()})"
        if isinstance(self._contents, dict) and self._contents:
            keys = "string" if isinstance(next(iter(self._contents)), str) else "int64"
            return f"map({keys},tensor(float))"  # ZipMap is the one operator that makes a map
        dtype = self.numpy().dtype
        return tensor_type("string" if dtype.kind in "SU" else dtype.name)

    def element_type(self) -> int:
        from onnx import helper  # slow to import

        return helper.np_dtype_to_tensor_dtype(self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._contents, list) and all(isinstance(x, np.ndarray) for x in self._contents)

    def update_inplace(self, data: Array | OrtValue) -> None:
        array, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (array.dtype, array.size):
            raise InputError(f"{type_of(new)} does not fill {type_of(array)}")
        if not array.flags.writeable:
            raise InputError("this OrtValue was made from a read-only array")
        array[...] = new.reshape(array.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: Any = None) -> None:
    if len(src) != len(dst):
        raise InputError(f"{len(src)} tensors cannot be copied to {len(dst)}")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)
