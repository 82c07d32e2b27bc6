"""ONNX Runtime's inference interface: `import graphkiln.compat.onnxruntime as ort`."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import graphkiln
from graphkiln.errors import GraphkilnError, InputError, ModelError
from graphkiln.signature import Spec

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "install",
    "set_default_logger_severity",
]
__version__ = "1.32.0"  # of the interface, for clients that test it

_PROVIDER = "CPUExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_UNNAMED_AXIS = re.compile(r".*\[\d+\]")  # graphkiln calls one after its place, as in "x[0]"
# Clients import these from ONNX Runtime's extension module, to catch them.
_ERRORS = {
    "InvalidArgument": InputError,
    **dict.fromkeys(["Fail", "RuntimeException", "EPFail"], GraphkilnError),
    **dict.fromkeys(["InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented"], ModelError),
}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` and the entry `graphkiln.precision` have an effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """The code already works at every size."""


@dataclass
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise ModelError(f"a session takes a path or bytes, not a {type(path_or_bytes).__name__}")
        if isinstance(sess_options, Sequence):
            raise GraphkilnError("the second argument is a SessionOptions; give `providers` by keyword")
        self._options = sess_options or SessionOptions()
        self.set_providers(providers)
        threads, precision = (
            self._options.intra_op_num_threads,
            self._options._entries.get("graphkiln.precision", "full"),
        )
        self._program = graphkiln.compile(path_or_bytes, threads=threads or None, precision=precision)
        self._model = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        results = self._program.run(input_feed)
        try:
            return [results[name] for name in output_names or results]
        except (KeyError, TypeError):
            known = list(results)
            unknown = next(name for name in output_names or () if name not in known)
            raise InputError(f"unknown output {unknown!r}; give a list of names from {known}") from None

    def get_inputs(self) -> list[NodeArg]:
        return [self._describe(*entry) for entry in self._program.inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [self._describe(*entry) for entry in self._program.outputs.items()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        needed, every = self._program.inputs, self._program._inputs
        return [self._describe(name, spec) for name, spec in every.items() if name not in needed]

    def get_modelmeta(self) -> ModelMetadata:
        model = self._proto()
        names = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
        return ModelMetadata(*names, model.model_version, {x.key: x.value for x in model.metadata_props})

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        providers = [providers] if isinstance(providers, str) else providers
        names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
        if others := [name for name in names if name != _PROVIDER]:
            warnings.warn(f"{', '.join(others)} is not available, so the model runs on the CPU", stacklevel=2)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def _proto(self) -> ModelProto:
        from graphkiln.frontends.onnx.loading import load_bytes, load_file  # slow to import

        model = self._model
        return load_bytes(memoryview(model), "the model") if isinstance(model, bytes) else load_file(model)

    def _describe(self, name: str, spec: Spec) -> NodeArg:
        text = f"tensor({_TYPE_NAMES.get(spec.type_name, spec.type_name.replace('_', ''))})"
        if spec.kind.endswith("map"):
            text = f"map({self._key_type(name)},{text})"
        for word, wrapper in (("sequence", "seq"), ("optional", "optional")):
            text = f"{wrapper}({text})" if word in spec.kind else text
        axes = [None if _UNNAMED_AXIS.fullmatch(str(axis)) else axis for axis in spec.shape or ()]
        return NodeArg(name, text, axes)

    def _key_type(self, name: str) -> str:
        from onnx import TensorProto

        graph = self._proto().graph
        declared = next(value.type for value in (*graph.input, *graph.output) if value.name == name)
        keys = declared.map_type.key_type or declared.sequence_type.elem_type.map_type.key_type
        return TensorProto.DataType.Name(keys).lower()


def get_available_providers() -> list[str]:
    return [_PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """graphkiln logs through `logging`, under its own name."""


def install() -> None:
    """Make `import onnxruntime` give this module. Call it before importing a library that does so."""
    capi, state = ModuleType("onnxruntime.capi"), ModuleType("onnxruntime.capi.onnxruntime_pybind11_state")
    vars(state).update(_ERRORS)
    vars(capi)["onnxruntime_pybind11_state"], globals()["capi"] = state, capi
    sys.modules.update({"onnxruntime": sys.modules[__name__], capi.__name__: capi, state.__name__: state})
