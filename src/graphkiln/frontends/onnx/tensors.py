"""Turns ONNX's element types and stored tensors into ours."""

from __future__ import annotations

import math
import os
import sys

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from graphkiln.errors import ModelError
from graphkiln.ir import Array, DType
from graphkiln.support.files import external_file, map_file

MAX_RANK = 32
MAX_SPARSE_BYTES = 1 << 31  # of all a model's sparse tensors, once they are made dense

_ELEMENT_TYPES = {
    code: DType.of(helper.tensor_dtype_to_np_dtype(code)) for code in helper.get_all_tensor_dtypes()
}


def element_type(code: int) -> DType:
    if code not in _ELEMENT_TYPES:
        raise ModelError(f"{code} is not an ONNX element type")
    return _ELEMENT_TYPES[code]


class TensorReader:
    """Reads the tensors of the model at `path`, which is None for a model in memory.

    `data` is the contents of external files by location, of which some may be known from the start.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, data: dict[str, memoryview] | None = None
    ) -> None:
        self._path = path
        self.data = dict(data or {})
        self.files: dict[str, str] = {}  # the paths of those that were read from disk
        self._sparse_bytes = 0

    def dense(self, tensor: TensorProto) -> Array:
        try:
            return self._elements(tensor)
        except (ModelError, ValueError, TypeError, OverflowError) as error:
            raise ModelError(f"cannot read tensor {tensor.name!r}: {error}") from None

    def sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices, shape = self.dense(tensor.values), self.dense(tensor.indices), tuple(tensor.dims)
        try:
            self._sparse_bytes += _count(shape) * values.itemsize
            if self._sparse_bytes > MAX_SPARSE_BYTES:
                raise ValueError(f"its shape {list(shape)} takes the model over the limit of 2 GiB")
            if values.shape != indices.shape[:1] or (indices < 0).any():
                raise ValueError("its indices do not suit its values")
            dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            dense.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape), values)
        except (ValueError, TypeError, IndexError, MemoryError) as error:
            raise ModelError(f"cannot read sparse tensor {tensor.values.name!r}: {error}") from None
        return dense

    def _elements(self, tensor: TensorProto) -> Array:
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        needed = -(-_count(shape) * dtype.bits // 8)
        raw: bytes | memoryview
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = self._external({entry.key: entry.value for entry in tensor.external_data}, needed)
        elif not (raw := tensor.raw_data):
            return numpy_helper.to_array(tensor).astype(dtype.numpy, copy=False)
        if dtype is DType.STRING:
            raise ValueError("strings cannot be stored as raw or external data")
        if len(raw) != needed:
            raise ValueError(f"{dtype}{list(shape)} takes {needed} bytes, but it has {len(raw)}")
        if dtype.bits < 8:
            packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(raw))
            return numpy_helper.to_array(packed)
        if dtype is DType.BOOL:
            return np.frombuffer(raw, np.uint8).reshape(shape).astype(bool)  # any byte but 0 is true
        return np.require(np.frombuffer(raw, dtype.numpy).reshape(shape), requirements="A")

    def _external(self, fields: dict[str, str], needed: int) -> memoryview:
        location = fields.get("location", "")
        offset, length = int(fields.get("offset") or 0), int(fields.get("length") or needed)
        if location not in self.data:
            self.data[location] = self._map(location)
        contents = self.data[location]
        if not 0 <= offset <= offset + length <= len(contents):
            raise ValueError(
                f"it takes {length} bytes from byte {offset} of {location!r}, which has only {len(contents)}"
            )
        return contents[offset : offset + length]

    def _map(self, location: str) -> memoryview:
        if self._path is None:
            raise ValueError(f"its data is in the file {location!r}, so give the model by its path")
        self.files[location] = path = external_file(self._path, location)
        contents = map_file(path)
        if is_lfs_pointer(contents):
            raise ValueError(f"its data file {path!r} is a Git LFS pointer; fetch it with `git lfs pull`")
        # Windows lets nobody delete or rewrite a mapped file, and a graph lingers until it is collected.
        return memoryview(bytes(contents)) if sys.platform == "win32" else contents


def is_lfs_pointer(contents: memoryview) -> bool:
    return b"version https://git-lfs" in bytes(contents[:32])


def _count(shape: tuple[int, ...]) -> int:
    if len(shape) > MAX_RANK:
        raise ValueError(f"its rank of {len(shape)} is over the limit of {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ValueError(f"its shape {list(shape)} has a negative size")
    return math.prod(shape)
