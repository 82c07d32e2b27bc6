"""The choices that shape a compilation."""

from __future__ import annotations

from typing import NamedTuple

from graphkiln.errors import GraphkilnError
from graphkiln.runtime import system

TARGETS = ("cpu", "gpu", "ref")


class Options(NamedTuple):
    target: str = "cpu"
    threads: int | None = None
    cpu: str | None = None
    winograd: bool = True
    tf32: bool = False

    @property
    def chosen_cpu(self) -> str:
        return self.cpu or system.runnable_cpus()[-1]

    def checked(self) -> Options:
        if self.target not in TARGETS:
            raise GraphkilnError(f"unknown target {self.target!r}; choose from {', '.join(TARGETS)}")
        if self.threads is not None and not (hasattr(self.threads, "__index__") and self.threads > 0):
            raise GraphkilnError(f"threads must be a positive integer or None, not {self.threads!r}")
        if self.target == "cpu" and self.cpu not in (None, *system.runnable_cpus()):
            raise GraphkilnError(
                f"cpu must be one that this machine can run, {system.runnable_cpus()}, not {self.cpu!r}"
            )
        return self
