"""What this machine has, and whether each kind of kernel gives `ref`'s answers on it."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import graphkiln
from graphkiln.diagnostics.comparison import Tolerance
from graphkiln.diagnostics.specimens import specimen
from graphkiln.errors import GraphkilnError
from graphkiln.runtime.processor import best_cpu
from graphkiln.runtime.topology import processor_description, usable_cores
from graphkiln.targets.gpu import describe_device

_PACKAGES = ("graphkiln", "numpy", "onnx", "llvmlite", "torch", "triton")
_DRIVERS = ("nvidia", "amdgpu")  # Linux's modules; Triton runs on no other system
_RUNS = 3  # on a GPU: launched one by one, captured, and replayed


class Survey(NamedTuple):
    facts: dict[str, str]
    targets: list[str]  # that can run here


def survey() -> Survey:
    named = re.search(r"model name\s*: (.*)", processor_description())
    processor = named[1] if named else platform.processor() or platform.machine()
    facts = {
        "System": platform.platform(),
        "Python": platform.python_version(),
        "Packages": ", ".join(_installed()),
        "CPU": f"{processor}, {best_cpu()}, {usable_cores()} core(s)",
    }
    try:
        facts["GPU"], targets = describe_device(), ["cpu", "gpu"]
    except GraphkilnError as error:
        facts["GPU"], targets = f"none: {error}", ["cpu"]
    return Survey(facts | {"GPU driver": ", ".join(_drivers()) or "none found"}, targets)


def _installed() -> Iterator[str]:
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            yield f"{name} {version(name)}"


def _drivers() -> Iterator[str]:
    for name in _DRIVERS:
        if (module := Path("/sys/module", name)).exists():
            file = module / "version"
            yield f"{name} {file.read_text().strip() if file.exists() else 'of the kernel'}"


def problem_with(kind: str, target: str) -> str | None:
    model, inputs = specimen(kind)
    try:
        expected = graphkiln.compile(model, target="ref").run(inputs)
        program = graphkiln.compile(model, target=target)
        for _ in range(_RUNS):
            if problems := Tolerance().problems(program.run(inputs), expected):
                return "; ".join(problems.values())
    except Exception as error:  # whatever a driver or a compiler raises is the finding
        return f"{type(error).__name__}: {error}"
    return f"NumPy interprets {', '.join(program.fallbacks)}" if program.fallbacks else None
