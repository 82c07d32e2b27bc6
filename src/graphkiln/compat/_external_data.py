"""Reads a model whose weights are somewhere that it cannot name."""

from __future__ import annotations

import os

import onnx

from graphkiln.frontends.onnx.loading import load_bytes, load_file
from graphkiln.frontends.onnx.tensors import TensorReader

_NO_FILE = "(a model in memory)"  # a reader is given a model's path, of which it uses the folder


def load_proto(model: str | os.PathLike[str] | bytes) -> onnx.ModelProto:
    return load_bytes(memoryview(model), "the model") if isinstance(model, bytes) else load_file(model)


def reader_for(
    model: str | os.PathLike[str] | bytes, folder: str, files: dict[str, memoryview] | None = None
) -> TensorReader:
    """Takes external data from `files`, or else from `folder`, or else from beside the model."""
    if folder:
        return TensorReader(os.path.join(folder, _NO_FILE), files)
    return TensorReader(None if isinstance(model, bytes) else model, files)
