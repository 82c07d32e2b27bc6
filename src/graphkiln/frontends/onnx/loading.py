"""From a path or bytes to a `ModelProto`."""

from __future__ import annotations

from pathlib import Path

import onnx
from google.protobuf import json_format, message, text_format

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.tensors import is_lfs_pointer, map_file

_DAMAGE = (
    message.DecodeError,
    text_format.Error,
    json_format.Error,
    onnx.parser.ParseError,
    ValueError,
    RuntimeError,
)


def load_file(path: Path) -> onnx.ModelProto:
    """The file's extension tells a text format from the binary one, as it does for `onnx.load`."""
    try:
        contents = map_file(path)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return load_bytes(contents, str(path), _form_of(path))


def binary_form(model: str | bytes | onnx.ModelProto) -> bytes | memoryview:
    """A model that has been read, in ONNX's binary format."""
    if isinstance(model, onnx.ModelProto):
        raise ModelError("a model over 2 GB must be compiled from a file with external data to be saved")
    if isinstance(model, bytes):
        return model
    path = Path(model)
    return map_file(path) if _form_of(path) == "protobuf" else load_file(path).SerializeToString()


def _form_of(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


def load_bytes(contents: memoryview, name: str, form: str = "protobuf") -> onnx.ModelProto:
    if not contents:
        raise ModelError(f"{name} is empty")
    if is_lfs_pointer(contents):
        raise ModelError(f"{name} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    model = onnx.ModelProto()
    try:
        if form == "protobuf":
            model.ParseFromString(contents)
        else:
            model = onnx.load_model_from_string(str(contents, "utf-8-sig"), form)
    except _DAMAGE as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short or damaged: {error}") from None
    if not model.HasField("graph"):
        raise ModelError(f"{name} is not an ONNX model, or is cut short: it has no graph")
    return model
