"""Functions that concern the whole process. Most set up something that graphkiln does without."""

from __future__ import annotations

from typing import Any

INTERFACE_VERSION = "1.32.0"  # for clients that test it

is_seeded = False


def get_version_string() -> str:
    return INTERFACE_VERSION


def get_build_info() -> str:
    from importlib.metadata import version  # slow to import

    return f"graphkiln {version('graphkiln')}, with the interface of ONNX Runtime {INTERFACE_VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def set_seed(seed: int) -> None:
    """It cannot be honoured, so from now on a model that would draw on it is refused."""
    global is_seeded
    is_seeded = True


def set_default_logger_severity(level: int) -> None:
    """graphkiln logs through `logging`, under its own name."""


def set_default_logger_verbosity(level: int) -> None:
    """See `set_default_logger_severity`."""


def set_default_logger_callback(*arguments: Any, **keywords: Any) -> None:
    """See `set_default_logger_severity`."""


def disable_telemetry_events() -> None:
    """graphkiln has no telemetry."""


def enable_telemetry_events() -> None:
    """graphkiln has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: Any = None) -> None:
    """Compiled code needs no library."""


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Sessions always share one pool, and each one's `intra_op_num_threads` limits its part."""


def create_and_register_allocator(mem_info: Any, arena_cfg: Any) -> None:
    """A program's memory is planned when it is compiled."""


def create_and_register_allocator_v2(provider_type: str, mem_info: Any, options: Any, arena_cfg: Any) -> None:
    """See `create_and_register_allocator`."""
