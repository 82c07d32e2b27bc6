"""The CPU that this process runs on: which code it can run, and what code should be tuned for."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from graphkiln.runtime import system, topology
from graphkiln.runtime.cache import cache_folder
from graphkiln.runtime.digests import remembered

_V2 = frozenset({"sse2", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "fma", "f16c"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# The names that `cpu=` takes, best last, and the features that each needs, by LLVM's names.
LEVELS = {
    "x86-64": frozenset({"sse2"}),
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v3-vnni": _V3 | {"avxvnni"},
    "x86-64-v4": _V4,
    "x86-64-v4-vnni": _V4 | {"avx512vnni"},
    "armv8-a": frozenset({"neon"}),
    "armv8.2-a-dotprod": frozenset({"neon", "dotprod"}),
    "armv8.6-a-i8mm": frozenset({"neon", "dotprod", "i8mm"}),
}

_NUMPY_NAMES = {"sse4.1": "SSE41", "sse4.2": "SSE42", "fma": "FMA3", "neon": "ASIMD", "dotprod": "ASIMDDP"}
_VENDORS = {"AuthenticAMD": "amd", "GenuineIntel": "intel"}
_FIRST_ZEN_FAMILY = 23


class Tuning(NamedTuple):
    """Fields of the cpu target's `Machine`. Code that is tuned for one machine still runs on others."""

    vendor: str = ""
    has_addition_pipes: bool = False
    l2_bytes: int = 0  # 0 if the system does not say


def can_run(cpu: object) -> bool:
    """Whether it names a level whose code runs here. LLVM is not asked if NumPy's answers settle it."""
    if not isinstance(cpu, str) or cpu not in LEVELS:
        return False
    answers = {feature: _ask_numpy(feature) for feature in LEVELS[cpu]}
    return False not in answers.values() and all(
        known or feature.replace("-", "") in _newer_features() for feature, known in answers.items()
    )


def runnable_cpus() -> tuple[str, ...]:
    """The CPUs whose code this one can run, best last."""
    return tuple(filter(can_run, LEVELS))


@cache
def best_cpu() -> str:
    return next(filter(can_run, reversed(LEVELS)))


@cache
def host_tuning() -> Tuning:
    description = topology.processor_description()
    vendor = next((name for word, name in _VENDORS.items() if word in description), "")
    family = re.search(r"[Ff]amily\W+(\d+)", description)
    is_zen = vendor == "amd" and family is not None and int(family[1]) >= _FIRST_ZEN_FAMILY
    return Tuning(vendor, is_zen, topology.second_cache_bytes())


def _ask_numpy(feature: str) -> bool | None:
    return system.NUMPY_CORE.__cpu_features__.get(_NUMPY_NAMES.get(feature, feature.upper()))


@cache
def _newer_features() -> list[str]:
    """With those that NumPy does not know, such as AVX-VNNI and i8mm. The names have no - or _ in them."""
    listed = topology.processor_description()  # Linux names them all there
    if sys.platform != "linux":
        try:  # LLVM is slow to load, so its answer is kept for each kind of CPU that shares the cache
            os.makedirs(folder := cache_folder(), mode=0o700, exist_ok=True)
            kind = f"{listed} {system.NUMPY_CORE.__cpu_features__}"
            listed = remembered(__file__, folder, kind, _features_from_llvm)
        except OSError:
            listed = _features_from_llvm()
    return re.sub("[-_]", "", listed).split()


def _features_from_llvm() -> str:
    import llvmlite.binding as llvm

    with suppress(RuntimeError):  # it cannot tell on every system
        return " ".join(name for name, is_present in llvm.get_host_cpu_features().items() if is_present)
    return ""
