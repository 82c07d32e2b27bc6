"""From a path or bytes to a `ModelProto`."""

from __future__ import annotations

import os
from collections.abc import Iterator

from google.protobuf import message

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.messages import ModelProto, TensorProto
from graphkiln.frontends.onnx.tensors import TensorReader, is_lfs_pointer
from graphkiln.support.files import map_file
from graphkiln.support.foreign_formats import foreign_file

BINARY = "protobuf"


def load_file(path: str | os.PathLike[str]) -> ModelProto:
    return load_bytes(map_file(path), str(path), form_of(path))


def load_with_data(path: str | os.PathLike[str]) -> ModelProto:
    """With its external data inside it. The `onnx` package would not follow the links of a cache."""
    return embed_data(load_file(path), TensorReader(path))


def embed_data(model: ModelProto, reader: TensorReader) -> ModelProto:
    from onnx import numpy_helper

    for tensor in _tensors_in(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(reader.dense(tensor), tensor.name))
    return model


def _tensors_in(part: message.Message) -> Iterator[TensorProto]:
    if isinstance(part, TensorProto):
        yield part
        return
    for field, value in part.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, message.Message) else value:
                yield from _tensors_in(inner)


def form_of(path: str | os.PathLike[str]) -> str:
    """The file's extension tells a text format from the binary one, as it does for `onnx.load`."""
    if (extension := os.path.splitext(path)[1].lower()) in ("", ".onnx"):
        return BINARY
    from onnx import serialization

    return serialization.registry.get_format_from_file_extension(extension) or BINARY


def load_bytes(contents: memoryview, name: str, form: str = BINARY) -> ModelProto:
    if not contents:
        raise ModelError(f"{name} is empty")
    if is_lfs_pointer(contents):
        raise ModelError(f"{name} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    model = ModelProto()
    try:
        if form == BINARY:
            model.ParseFromString(contents)
        else:
            model = _from_text(str(contents, "utf-8-sig"), form)
    except (message.DecodeError, ValueError, RuntimeError) as error:
        damaged = f"{name} is not an ONNX model, or is cut short or damaged: {error}"
        raise ModelError(foreign_file(name, contents) or damaged) from None
    if not model.HasField("graph"):
        damaged = f"{name} is not an ONNX model, or is cut short: it has no graph"
        raise ModelError(foreign_file(name, contents) or damaged)
    return model


def _from_text(text: str, form: str) -> ModelProto:
    import onnx
    from google.protobuf import json_format, text_format

    try:
        return onnx.load_model_from_string(text, form)
    except (text_format.Error, json_format.Error, onnx.parser.ParseError) as error:
        raise ValueError(str(error)) from None
