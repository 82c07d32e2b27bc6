"""Compiles a TensorFlow model. Once it has been converted, a start needs no TensorFlow."""

from __future__ import annotations

import os
from collections.abc import Sequence

from graphkiln.compilation.converting import compile_converted, converted
from graphkiln.compilation.onnx_recipe import MODEL_FILE, Shapes
from graphkiln.errors import ModelError
from graphkiln.frontends.tensorflow import convert
from graphkiln.runtime.cache import cache_folder
from graphkiln.runtime.digests import file_digest
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program
from graphkiln.support.files import unreadable
from graphkiln.support.foreign_formats import TensorFlowModel


def compile_tensorflow(model: TensorFlowModel, shapes: Shapes | None, options: Options) -> Program:
    digests = _digests(model)
    files = {MODEL_FILE: _converted(model, digests, (), False)}
    return compile_converted((model.format, digests), lambda: files, shapes, options)


def as_onnx(model: TensorFlowModel, outputs: Sequence[str] = (), channels_first: bool = False) -> bytes:
    return bytes(_converted(model, _digests(model), outputs, channels_first))


def _converted(
    model: TensorFlowModel, digests: dict[str, str], outputs: Sequence[str], channels_first: bool
) -> bytes | memoryview:
    def convert_unchanged() -> bytes:
        result = convert(model, outputs, channels_first)
        if _digests(model) != digests:
            raise ModelError(f"{model.path} changed while it was being converted")
        return result

    return converted("tensorflow", (model.format, digests, list(outputs), channels_first), convert_unchanged)


def _digests(model: TensorFlowModel) -> dict[str, str]:
    try:
        return {os.path.relpath(x, model.path): file_digest(x, cache_folder()) for x in model.files()}
    except OSError as error:
        raise unreadable(model.path, error) from None
