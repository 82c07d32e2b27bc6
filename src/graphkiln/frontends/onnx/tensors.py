"""Turns ONNX's element types and stored tensors into ours."""

from __future__ import annotations

import math
import os
import sys
from typing import TYPE_CHECKING

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.messages import TensorProto
from graphkiln.frontends.onnx.wire import TICKET_BYTES
from graphkiln.ir import Array, DType
from graphkiln.support.files import drop_pages, external_file, map_file

if TYPE_CHECKING:
    from onnx import SparseTensorProto

MAX_RANK = 32
MAX_SPARSE_BYTES = 1 << 31  # of all a model's sparse tensors, once they are made dense
_COPIED_BYTES = 32 << 20  # at a time

# ONNX's names are ours without the underscores, or NumPy's, apart from these.
_BY_NAME = {
    name.replace("_", "").upper(): dtype for dtype in DType for name in (dtype.name, dtype.numpy_name)
}
_BY_NAME |= {"FLOAT": DType.FLOAT32, "DOUBLE": DType.FLOAT64}
_ELEMENT_TYPES = {code: _BY_NAME[name] for name, code in TensorProto.DataType.items() if name in _BY_NAME}

_LISTS = {  # the types whose elements a tensor may list as they are
    DType.FLOAT32: ("float_data", np.float32),
    DType.FLOAT64: ("double_data", np.float64),
    DType.INT64: ("int64_data", np.int64),
    **dict.fromkeys([DType.INT32, DType.INT8, DType.UINT8], ("int32_data", np.int32)),
}


def element_type(code: int) -> DType:
    if code not in _ELEMENT_TYPES:
        raise ModelError(f"{code} is not an ONNX element type")
    return _ELEMENT_TYPES[code]


class TensorReader:
    """Reads the tensors of the model at `path`, which is None for a model in memory.

    `data` is the contents of external files by location, of which some may be known from the start.
    `cut` is the data that `wire.py` has cut out of the model.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        data: dict[str, memoryview] | None = None,
        cut: dict[bytes, memoryview] | None = None,
    ) -> None:
        self._path, self._cut = path, cut or {}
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
        if is_external := tensor.data_location == TensorProto.EXTERNAL:
            raw = self._external({entry.key: entry.value for entry in tensor.external_data}, needed)
        elif not (raw := self.redeemed(tensor.raw_data)):
            return _listed_elements(tensor, dtype)
        if dtype is DType.STRING:
            raise ValueError("strings cannot be stored as raw or external data")
        if len(raw) != needed:
            raise ValueError(f"{dtype}{list(shape)} takes {needed} bytes, but it has {len(raw)}")
        if dtype.bits < 8:
            packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(raw))
            return _decoded_by_onnx(packed)
        if dtype is DType.BOOL:
            return np.frombuffer(raw, np.uint8).reshape(shape).astype(bool)  # any byte but 0 is true
        array = np.frombuffer(raw, dtype.numpy).reshape(shape)
        if not isinstance(raw, memoryview):
            return np.require(array, requirements="A")
        if array.flags.aligned and (is_external or isinstance(raw.obj, bytes)):
            return array
        return _copied_out(array, raw)

    def redeemed(self, raw_data: bytes) -> bytes | memoryview:
        return self._cut.get(raw_data, raw_data) if len(raw_data) == TICKET_BYTES else raw_data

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


def _copied_out(array: Array, memory: memoryview) -> Array:
    """A model's own file may be written over while a program still interprets its weights."""
    copy = np.empty_like(array)
    source, destination = np.frombuffer(memory, np.uint8), copy.reshape(-1).view(np.uint8)
    for start in range(0, source.size, _COPIED_BYTES):
        destination[start : start + _COPIED_BYTES] = source[start : start + _COPIED_BYTES]
        drop_pages(memory)
    return copy


def _listed_elements(tensor: TensorProto, dtype: DType) -> Array:
    is_listed = not tensor.HasField("raw_data") or 0 in tensor.dims
    if dtype in _LISTS and is_listed and not tensor.HasField("segment"):
        field, stored_as = _LISTS[dtype]
        if len(numbers := getattr(tensor, field)) == math.prod(tensor.dims):
            return np.array(numbers, stored_as).astype(dtype.numpy, copy=False).reshape(tuple(tensor.dims))
    return _decoded_by_onnx(tensor).astype(dtype.numpy, copy=False)


def _decoded_by_onnx(tensor: TensorProto) -> Array:
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def is_lfs_pointer(contents: memoryview) -> bool:
    return b"version https://git-lfs" in bytes(contents[:32])


def _count(shape: tuple[int, ...]) -> int:
    if len(shape) > MAX_RANK:
        raise ValueError(f"its rank of {len(shape)} is over the limit of {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ValueError(f"its shape {list(shape)} has a negative size")
    return math.prod(shape)
