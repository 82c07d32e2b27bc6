"""ONNX's protobuf classes, without the rest of its package, whose import takes longer than most compilations.

`onnx` imports `ml_dtypes`, which registers thousands of loops with NumPy. The rest of this frontend imports
those two only for a model that needs them.
"""

from __future__ import annotations

import importlib.util
import os
from types import ModuleType
from typing import TYPE_CHECKING


def _generated_module() -> ModuleType:
    """Protobuf keeps one class for each message, so these are the very classes that `onnx` has."""
    package = importlib.util.find_spec("onnx")
    assert package and package.origin
    path = os.path.join(os.path.dirname(package.origin), "onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, TensorProto
else:
    _classes = _generated_module()
    AttributeProto, ModelProto, TensorProto = (
        _classes.AttributeProto,
        _classes.ModelProto,
        _classes.TensorProto,
    )

__all__ = ["AttributeProto", "ModelProto", "TensorProto"]
