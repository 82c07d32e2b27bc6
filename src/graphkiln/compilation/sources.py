"""Turns the other ways of giving a model, a hub address and an open file, into a path or bytes."""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress
from typing import Any

from graphkiln.errors import ModelError
from graphkiln.support.files import unreadable


def is_from_torch(model: Any) -> bool:
    torch: Any = sys.modules.get("torch")  # whoever has such a model has imported it
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def resolved(model: Any) -> Any:
    if isinstance(model, str) and model.startswith("hf://"):
        from graphkiln.support.hub import download

        return download(model)
    return _path_of(model) or _rest_of(model) if hasattr(model, "read") else model


def unchanging(model: Any) -> Any:
    """Bytes in place of a `ModelProto` or a buffer, which its owner may change."""
    if isinstance(model, bytearray | memoryview):
        return bytes(model)
    if (onnx := sys.modules.get("onnx")) and isinstance(model, onnx.ModelProto):
        from google.protobuf.message import EncodeError

        with suppress(EncodeError, ValueError):  # over 2 GB
            return model.SerializeToString()
    return model


def _path_of(file: Any) -> str | None:
    """The path of a plain file of which nothing has been read. Its external data can then be found."""
    with suppress(OSError, ValueError):
        is_plain = isinstance(getattr(file, "raw", file), io.FileIO) and not file.writable()
        is_whole = is_plain and isinstance(file.name, str | os.PathLike) and file.tell() == 0
        if is_whole and os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
            return os.fspath(file.name)
    return None


def _rest_of(file: Any) -> Any:
    name = getattr(file, "name", "the model's file")
    if isinstance(file, io.TextIOBase):
        raise ModelError(f'{name} is open as text; open it with "rb"')
    try:
        contents = file.read()
    except (OSError, ValueError, EOFError) as error:
        raise unreadable(name, error) from None
    if not contents:
        raise ModelError(f"{name} is empty, or has been read to its end")
    return contents
