"""How the benchmarks read time and memory."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

Entrant = TypeVar("Entrant")
Run = Callable[[], object]


def durations(run: Run, seconds: float, clock: Callable[[], float] = time.perf_counter) -> list[float]:
    """Of each call, until that long has passed. There is at least one."""
    times: list[float] = []
    deadline = clock() + seconds
    while (start := clock()) < deadline or not times:
        run()
        times.append(clock() - start)
    return times


def warm_mean(run: Run, seconds: float) -> float:
    """The mean time of a call, after one that does not count."""
    run()
    return statistics.fmean(durations(run, seconds))


def in_turns(
    entrants: Collection[Entrant], measure: Callable[[Entrant], float], rounds: int, pause: float = 0
) -> list[list[float]]:
    """Each entrant's figure in each round. Taking turns lets a change in the load fall on all alike.

    The pause before a turn is for the last entrant's threads to stop spinning.
    """
    figures: list[list[float]] = [[] for _ in entrants]
    for _ in range(rounds):
        for entrant, own in zip(entrants, figures, strict=True):
            if pause:
                time.sleep(pause)
            own.append(measure(entrant))
    return figures


def status_mib(field: str) -> float:
    """One of Linux's counts of this process's memory, such as VmRSS."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
