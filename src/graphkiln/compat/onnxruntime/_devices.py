"""Providers, devices and kinds of memory. There is one of each: the CPU's."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from graphkiln.errors import InputError

PROVIDER = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def warn_of_others(providers: Sequence[Any] | None) -> None:
    """A provider is a name, or a name with its options."""
    providers = [providers] if isinstance(providers, str) else providers
    names = [str(x[0] if isinstance(x, tuple | list) and x else x) for x in providers or ()]
    if others := [name for name in names if name != PROVIDER]:
        warnings.warn(f"{', '.join(others)} is not available, so the model runs on the CPU", stacklevel=3)


def require_cpu(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise InputError(f"there is no device {device_type!r} here; only 'cpu'")


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


@dataclass
class OrtMemoryInfo:
    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT


class OrtArenaCfg:
    """Has no effect: a program's memory is planned when it is compiled."""

    def __init__(self, *settings: Any) -> None:
        pass


class OrtDevice:
    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        require_cpu(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return 0

    def device_vendor_id(self) -> int:
        return 0

    def device_mem_type(self) -> int:
        return 0
