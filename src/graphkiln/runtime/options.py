"""The choices that shape a compilation."""

from __future__ import annotations

from typing import NamedTuple

from graphkiln.errors import GraphkilnError
from graphkiln.runtime.processor import Tuning, best_cpu, can_run, host_tuning, runnable_cpus

TARGETS = ("cpu", "gpu", "ref")
PRECISIONS = ("full", "fast")


class Options(NamedTuple):
    target: str = "cpu"
    threads: int | None = None
    cpu: str | None = None
    winograd: bool = True
    tf32: bool = False
    precision: str = "full"
    skip_padding: bool = False
    tune: bool = False

    @property
    def chosen_cpu(self) -> str:
        return self.cpu or best_cpu()

    @property
    def tuning(self) -> Tuning:
        """Code for a named CPU is the same wherever it is compiled."""
        return Tuning() if self.cpu else host_tuning()

    @property
    def code_settings(self) -> tuple[object, ...]:
        """All here that decides the cpu target's code, for the cache's key."""
        return self.chosen_cpu, self.tuning, bool(self.winograd), self.precision, bool(self.skip_padding)

    def checked(self) -> Options:
        if self.target not in TARGETS:
            raise GraphkilnError(f"unknown target {self.target!r}; choose from {', '.join(TARGETS)}")
        if not (isinstance(self.precision, str) and self.precision in PRECISIONS):
            raise GraphkilnError(f"unknown precision {self.precision!r}; choose from {', '.join(PRECISIONS)}")
        if self.threads is not None and not (hasattr(self.threads, "__index__") and self.threads > 0):
            raise GraphkilnError(f"threads must be a positive integer or None, not {self.threads!r}")
        if self.target == "cpu" and self.cpu is not None and not can_run(self.cpu):
            raise GraphkilnError(
                f"cpu must be one that this machine can run, {runnable_cpus()}, not {self.cpu!r}"
            )
        return self
