"""The settings of a session and of a run. Those that only tune ONNX Runtime's own engine have no effect."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from graphkiln.compat.onnxruntime._devices import warn_of_others
from graphkiln.compat.onnxruntime._values import OrtValue, contents
from graphkiln.errors import GraphkilnError, InputError

PRECISION_ENTRY = "graphkiln.precision"
DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"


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


class _NoEntry(GraphkilnError, KeyError, RuntimeError):
    """ONNX Runtime's clients catch the last of these."""


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise _NoEntry(f"there is no entry {key!r}")
    return entries[key]


@dataclass
class ModelChanges:
    """What a session's options put into the model before it is compiled."""

    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    shared_weights: dict[str, Any] = field(default_factory=dict)  # a model takes those that it has
    external_weights: dict[str, Any] = field(default_factory=dict)  # a model must have each
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass
class SessionOptions:
    """The entry `graphkiln.precision` is `graphkiln.compile`'s `precision`."""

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
    profile_file_prefix: str = "onnxruntime_profile_"
    use_per_session_threads: bool = True
    _changes: ModelChanges = field(default_factory=ModelChanges, repr=False)
    _has_providers: bool = field(default=False, repr=False)

    __hash__ = object.__hash__  # clients key their caches of sessions by it

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle has fewer fields."""
        vars(self).update(vars(SessionOptions()) | state)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key.startswith("graphkiln.") and key != PRECISION_ENTRY:
            raise GraphkilnError(f"unknown entry {key!r}; graphkiln has only {PRECISION_ENTRY!r}")
        if (key, value) == ("session.set_denormal_as_zero", "1"):
            warnings.warn(f"{key} is not available, so the tiniest floats keep their values", stacklevel=2)
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._changes.sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._changes.sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._changes.shared_weights[name] = contents(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise InputError(f"there are {len(names)} names for {len(values)} initializers")
        self._changes.external_weights.update(zip(names, map(contents, values), strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise InputError("each file needs a name, a buffer and a length")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._changes.files[name] = bytes(buffer)[:length]

    def add_provider(self, provider: str, options: Mapping[str, str]) -> None:
        warn_of_others([provider])
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def register_custom_ops_library(self, path: str) -> None:
        raise GraphkilnError(
            f"{path} holds kernels for ONNX Runtime; define its operators with graphkiln.register_operator"
        )


def own_options(given: Any) -> SessionOptions:
    """A program that imports both packages may give the other's, whose entries cannot be listed."""
    if not given or isinstance(given, SessionOptions):
        return given or SessionOptions()
    warnings.warn("these are not the adapter's SessionOptions, so only their threads count", stacklevel=3)
    return SessionOptions(given.intra_op_num_threads)


@dataclass
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    __hash__ = object.__hash__

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> None:
        raise GraphkilnError("LoRA adapters are not supported; give their weights as inputs of the run")
