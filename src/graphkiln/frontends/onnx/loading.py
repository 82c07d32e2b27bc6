"""From a path or bytes to a `ModelProto`."""

from __future__ import annotations

import os
from collections.abc import Iterator

import onnx
from google.protobuf import json_format, message, text_format

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.tensors import TensorReader, is_lfs_pointer
from graphkiln.support.files import map_file
from graphkiln.support.foreign_formats import foreign_file

BINARY = "protobuf"

_DAMAGE = (
    message.DecodeError,
    text_format.Error,
    json_format.Error,
    onnx.parser.ParseError,
    ValueError,
    RuntimeError,
)


def load_file(path: str | os.PathLike[str]) -> onnx.ModelProto:
    return load_bytes(map_file(path), str(path), form_of(path))


def load_with_data(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """With its external data inside it. The `onnx` package would not follow the links of a cache."""
    return embed_data(load_file(path), TensorReader(path))


def embed_data(model: onnx.ModelProto, reader: TensorReader) -> onnx.ModelProto:
    for tensor in _tensors_in(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(onnx.numpy_helper.from_array(reader.dense(tensor), tensor.name))
    return model


def _tensors_in(part: message.Message) -> Iterator[onnx.TensorProto]:
    if isinstance(part, onnx.TensorProto):
        yield part
        return
    for field, value in part.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, message.Message) else value:
                yield from _tensors_in(inner)


def form_of(path: str | os.PathLike[str]) -> str:
    """The file's extension tells a text format from the binary one, as it does for `onnx.load`."""
    extension = os.path.splitext(path)[1].lower()
    return onnx.serialization.registry.get_format_from_file_extension(extension) or BINARY


def load_bytes(contents: memoryview, name: str, form: str = BINARY) -> onnx.ModelProto:
    if not contents:
        raise ModelError(f"{name} is empty")
    if is_lfs_pointer(contents):
        raise ModelError(f"{name} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    model = onnx.ModelProto()
    try:
        if form == BINARY:
            model.ParseFromString(contents)
        else:
            model = onnx.load_model_from_string(str(contents, "utf-8-sig"), form)
    except _DAMAGE as error:
        damaged = f"{name} is not an ONNX model, or is cut short or damaged: {error}"
        raise ModelError(foreign_file(name, contents) or damaged) from None
    if not model.HasField("graph"):
        damaged = f"{name} is not an ONNX model, or is cut short: it has no graph"
        raise ModelError(foreign_file(name, contents) or damaged)
    return model
