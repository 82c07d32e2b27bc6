"""Compile ONNX models to fused, vectorised, threaded native code."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from graphkiln.errors import GraphkilnError, InputError, ModelError

if TYPE_CHECKING:
    from graphkiln import vespa
    from graphkiln.compilation import compile, load
    from graphkiln.frontends.onnx.custom import register_operator
    from graphkiln.generation import Decoder
    from graphkiln.quantizer import quantize
    from graphkiln.runtime.program import Program

__all__ = [
    "Decoder",
    "GraphkilnError",
    "InputError",
    "ModelError",
    "Program",
    "compile",
    "load",
    "quantize",
    "register_operator",
    "vespa",
]

_HOMES = {
    "Decoder": "generation",
    "compile": "compilation",
    "load": "compilation",
    "quantize": "quantizer",
    "Program": "runtime.program",
    "register_operator": "frontends.onnx.custom",
}


def __getattr__(name: str) -> Any:
    if name == "vespa":
        return importlib.import_module("graphkiln.vespa")
    if name not in _HOMES:
        raise AttributeError(f"module 'graphkiln' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphkiln.{_HOMES[name]}"), name)
