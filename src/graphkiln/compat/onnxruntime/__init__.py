"""ONNX Runtime's inference interface: `import graphkiln.compat.onnxruntime as ort`. Its names are theirs."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from graphkiln.compat.onnxruntime._binding import IOBinding
from graphkiln.compat.onnxruntime._descriptions import ModelMetadata, NodeArg
from graphkiln.compat.onnxruntime._devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtMemoryInfo,
    OrtMemType,
    get_all_providers,
    get_available_providers,
    get_device,
)
from graphkiln.compat.onnxruntime._environment import (
    INTERFACE_VERSION,
    create_and_register_allocator,
    create_and_register_allocator_v2,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from graphkiln.compat.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from graphkiln.compat.onnxruntime._session import InferenceSession
from graphkiln.compat.onnxruntime._values import OrtValue, copy_tensors

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
__version__ = INTERFACE_VERSION

_TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")


def install() -> None:
    """Make `import onnxruntime` give this module. Call it before importing a library that does so.

    If ONNX Runtime is installed, its tools, such as `onnxruntime.quantization`, can still be imported.
    """
    from graphkiln.compat.onnxruntime._installing import stand_in

    if sys.modules.get("onnxruntime") is not sys.modules[__name__]:
        stand_in(sys.modules[__name__])


def __getattr__(name: str) -> ModuleType:
    """Else `from onnxruntime import quantization` would load a second copy, under this package's name."""
    if name in _TOOLS and sys.modules.get("onnxruntime") is sys.modules[__name__]:
        try:
            return importlib.import_module(f"onnxruntime.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"onnxruntime.{name}":
                raise
    raise AttributeError(f"graphkiln's adapter for ONNX Runtime has no {name!r}")
