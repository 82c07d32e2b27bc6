"""What the operating system says about this machine's cores and caches."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import sys
from contextlib import suppress
from functools import cache
from itertools import takewhile

_CPUS = "/sys/devices/system/cpu"

# Windows' SYSTEM_LOGICAL_PROCESSOR_INFORMATION: a mask of CPUs, what they share, a cache's level and size.
_RELATION = struct.Struct("<QI4xB3xI8x")
_SHARE_A_CORE, _SHARE_A_CACHE = 0, 2


@cache
def processor_description(path: str = "/proc/cpuinfo") -> str:
    """Free text with the vendor and family, and on Linux the features."""
    with suppress(OSError), open(path) as file:
        return "".join(takewhile(str.strip, file))  # the first CPU's paragraph
    return os.environ.get("PROCESSOR_IDENTIFIER", "")


def usable_cores() -> int:
    """The physical cores that this process may run on, within its control group's quota."""
    if sys.platform == "linux":
        cores = len(set(map(_core_of, os.sched_getaffinity(0))))
    elif sys.platform == "win32":
        allowed, whole, this_process = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p(-1)
        ctypes.windll.kernel32.GetProcessAffinityMask(this_process, *map(ctypes.byref, (allowed, whole)))
        cores = sum(kind == _SHARE_A_CORE and cpus & allowed.value != 0 for cpus, kind, *_ in _relations())
    else:
        cores = _sysctl("hw.physicalcpu")
    return math.ceil(min(cores or os.cpu_count() or 1, cgroup_quota()))


def second_cache_bytes() -> int:
    """One core's share of the second-level cache, or 0 if the system does not say."""
    if sys.platform == "linux":
        for index in range(3):  # two are of the first level
            folder = f"{_CPUS}/cpu0/cache/index{index}"
            with suppress(ValueError):
                names = "level", "size", "shared_cpu_map"
                (level,), (size,), (mask,) = (_words(f"{folder}/{name}") for name in names)
                cpus = int(mask.replace(",", ""), 16)
                sharers = {_core_of(cpu) for cpu in range(cpus.bit_length()) if cpus >> cpu & 1}
                if level == "2":
                    return (int(size.removesuffix("K")) << 10) // max(len(sharers), 1)
        return 0
    elif sys.platform == "win32":
        cores = [cpus for cpus, kind, *_ in _relations() if kind == _SHARE_A_CORE]
        for cpus, kind, level, size in _relations():
            if (kind, level) == (_SHARE_A_CACHE, 2) and cpus & 1:
                return size // max(sum(core & cpus != 0 for core in cores), 1)
        return 0
    else:
        return _sysctl("hw.perflevel0.l2cachesize") // max(_sysctl("hw.perflevel0.cpusperl2"), 1)


def cgroup_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """In cores: the tightest limit on this process's group or one above it."""
    version_1 = _words(f"{root}/cpu/cpu.cfs_quota_us") + _words(f"{root}/cpu/cpu.cfs_period_us")
    group = next((line[3:] for line in _words(membership) if line.startswith("0::")), "/").split("/")
    version_2 = [_words("/".join([root, *group[:depth], "cpu.max"])) for depth in range(1, len(group) + 1)]
    limits = [words for words in (version_1, *version_2) if len(words) == 2 and words[0].isdigit()]
    return min((int(quota) / int(period) for quota, period in limits), default=math.inf)


@cache
def _core_of(cpu: int) -> str:
    """The same for all the hyperthreads of one core."""
    return "".join(_words(f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list")) or str(cpu)


def _words(path: str) -> list[str]:
    with suppress(OSError), open(path) as file:
        return file.read().split()
    return []


@cache
def _relations() -> list[tuple[int, ...]]:
    """Of the group of up to 64 CPUs in which Windows has put this process."""
    ask, size = ctypes.CDLL("kernel32").GetLogicalProcessorInformation, ctypes.c_ulong()
    ask(None, ctypes.byref(size))
    ask(table := ctypes.create_string_buffer(size.value), ctypes.byref(size))
    return list(_RELATION.iter_unpack(table.raw))


def _sysctl(name: str) -> int:
    """A number that macOS keeps, or 0."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, 0)
    return value.value
