"""Puts the adapter in ONNX Runtime's place, and leaves that package's tools within reach."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Mapping
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from graphkiln.compat import STAND_INS
from graphkiln.compat.onnxruntime._type_helper import TypeHelper
from graphkiln.errors import GraphkilnError, InputError, ModelError

_EXTENSION = "onnxruntime.capi.onnxruntime_pybind11_state"
_LOADED_EXTENSION = sys.modules.get(_EXTENSION)  # it cannot be loaded twice
_TOOLS_FUNCTIONS = ("quantize_", "get_shape_inference_function")  # what the tools take from the extension

# Clients import these from the extension module, to catch them.
_ERRORS = {
    "InvalidArgument": InputError,
    **dict.fromkeys(
        ["Fail", "RuntimeException", "EPFail", "EngineError", "NotFound", "DeviceReset"], GraphkilnError
    ),
    **dict.fromkeys(["InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented"], ModelError),
    **dict.fromkeys(["NoModel", "ModelLoaded", "ModelLoadCanceled", "ModelRequiresCompilation"], ModelError),
}


def stand_in(adapter: ModuleType) -> None:
    folders = _original_folders()
    adapter.__path__[1:] = folders
    capi = _module("onnxruntime.capi", {"__path__": [os.path.join(folder, "capi") for folder in folders]})
    names = {name: getattr(adapter, name) for name in adapter.__all__} | _ERRORS
    names["__getattr__"] = partial(_from_extension, tuple(capi.__path__))
    for part in ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection"):
        setattr(capi, part, _module(f"{capi.__name__}.{part}", names))
    vars(adapter)["capi"] = capi
    sys.modules["onnxruntime"] = adapter
    if not folders:
        tools = vars(adapter)["transformers"] = _module("onnxruntime.transformers", {"__path__": []})
        helpers = _module(f"{tools.__name__}.io_binding_helper", {"TypeHelper": TypeHelper})
        vars(tools)["io_binding_helper"] = helpers
        if STAND_INS not in sys.path:
            sys.path.append(STAND_INS)  # for its entry in `importlib.metadata`


def _original_folders() -> list[str]:
    """Where ONNX Runtime's own package is, if it is installed."""
    spec = PathFinder.find_spec("onnxruntime", [folder for folder in sys.path if folder != STAND_INS])
    return list(spec.submodule_search_locations or ()) if spec and spec.origin else []


def _module(name: str, contents: Mapping[str, Any]) -> ModuleType:
    module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None))
    vars(module).update(contents)
    return module


def _from_extension(folders: tuple[str, ...], name: str) -> Any:
    if name.startswith(_TOOLS_FUNCTIONS) and (extension := _LOADED_EXTENSION or _load_extension(folders)):
        return getattr(extension, name)
    raise AttributeError(f"graphkiln's adapter for ONNX Runtime has no {name!r}")


@cache
def _load_extension(folders: tuple[str, ...]) -> ModuleType | None:
    spec = PathFinder.find_spec(_EXTENSION, folders)
    if spec is None or spec.loader is None:
        return None
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # `disable_telemetry_events` does not reach it
    ours = sys.modules.pop(_EXTENSION)
    try:
        spec.loader.exec_module(extension := importlib.util.module_from_spec(spec))
    finally:
        sys.modules[_EXTENSION] = ours
    return extension
