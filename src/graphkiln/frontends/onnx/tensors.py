"""Turns ONNX's element types and stored tensors into ours."""

from __future__ import annotations

import math
import mmap
import os
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from graphkiln.errors import ModelError
from graphkiln.ir import Array, DType

MAX_RANK = 32
MAX_SPARSE_BYTES = 1 << 31  # once it is made dense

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

    def __init__(self, path: Path | None = None, data: dict[str, memoryview] | None = None) -> None:
        self._path = path
        self.data = dict(data or {})
        self.files: list[Path] = []  # of external data

    def dense(self, tensor: TensorProto) -> Array:
        try:
            return self._elements(tensor)
        except (ModelError, ValueError, TypeError, OverflowError) as error:
            raise ModelError(f"cannot read tensor {tensor.name!r}: {error}") from None

    def sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices, shape = self.dense(tensor.values), self.dense(tensor.indices), tuple(tensor.dims)
        try:
            if _count(shape) * values.itemsize > MAX_SPARSE_BYTES:
                raise ValueError(f"its shape {list(shape)} is over the limit of {MAX_SPARSE_BYTES} bytes")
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
        if len(raw) != needed:
            raise ValueError(f"{dtype}{list(shape)} takes {needed} bytes, but it has {len(raw)}")
        if dtype.bits < 8:
            return numpy_helper.to_array(
                TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(raw))
            )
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
        path = _confined(self._path, location)
        if not os.path.isfile(path):
            raise ValueError(f"its data file {str(path)!r} is missing")
        try:
            contents = map_file(path)
        except OSError as error:
            raise ValueError(error) from None
        if is_lfs_pointer(contents):
            raise ValueError(
                f"its data file {str(path)!r} is a Git LFS pointer; fetch it with `git lfs pull`"
            )
        self.files.append(path)
        return contents


def map_file(path: Path) -> memoryview:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(file.read())  # neither an empty file nor a pipe can be mapped
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def is_lfs_pointer(contents: memoryview) -> bool:
    return b"version https://git-lfs" in bytes(contents[:32])


def _confined(model: Path, location: str) -> Path:
    """The file at `location`, which must lie in the model's folder.

    A model that is a link has two folders. The Hugging Face cache links a model and its data into one store.
    """
    real_folder = Path(os.path.realpath(model)).parent
    folders = Path(os.path.realpath(model.parent)), real_folder
    path = model.parent / location
    if not os.path.lexists(path) and os.path.lexists(real_folder / location):
        path = real_folder / location
    if os.path.isabs(location) or not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
        raise ValueError(f"its data file {location!r} is outside the model's folder")
    return path


def _count(shape: tuple[int, ...]) -> int:
    if len(shape) > MAX_RANK:
        raise ValueError(f"its rank of {len(shape)} is over the limit of {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ValueError(f"its shape {list(shape)} has a negative size")
    return math.prod(shape)
