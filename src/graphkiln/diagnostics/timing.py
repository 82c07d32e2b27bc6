"""Times engines against each other, and lays out where one run's time goes."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphkiln.runtime.profile import Profile

_ROUNDS, _SECONDS_EACH, _MOST_RUNS = 5, 2.0, 20_000
_SETTLING_SECONDS = 0.05  # for one engine's idle threads to stop spinning before the next is timed


def race(engines: Mapping[str, Callable[[], Any]], iterations: int | None) -> dict[str, dict[str, float]]:
    """The engines take turns, so that a change in the machine's speed affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(1, _ROUNDS + 1):
        for name, run in engines.items():
            time.sleep(_SETTLING_SECONDS if len(engines) > 1 else 0)
            run()
            seconds, deadline = times[name], time.perf_counter() + _SECONDS_EACH / _ROUNDS
            while len(seconds) < (iterations or _MOST_RUNS) * turn // _ROUNDS:
                start = time.perf_counter()
                run()
                seconds.append(time.perf_counter() - start)
                if not iterations and start + seconds[-1] > deadline:
                    break
    return {name: _summary(seconds) for name, seconds in times.items()}


def _summary(seconds: list[float]) -> dict[str, float]:
    percentiles = {f"p{x}_ms": float(np.percentile(seconds, x)) * 1e3 for x in (50, 90, 99)}
    return percentiles | {"runs_per_second": len(seconds) / sum(seconds), "runs": len(seconds)}


def kernel_rows(profile: Profile) -> list[dict[str, Any]]:
    return [
        {
            "kernel": kernel.kind,
            "nodes": kernel.nodes,
            "ms": kernel.seconds * 1e3,
            "share_of_run": kernel.seconds / profile.seconds,
            "gflops": kernel.gflops,
            "gbps": kernel.gbps,
            "share_of_peak": profile.share_of_peak(kernel),
        }
        for kernel in sorted(profile.kernels, key=lambda kernel: -kernel.seconds)
    ]


def trace_events(profile: Profile) -> list[dict[str, Any]]:
    """Chrome's trace format, in microseconds."""
    events, now = [], 0.0
    for kernel in profile.kernels:
        name, duration = " ".join([kernel.kind, *kernel.nodes[:1]]), kernel.seconds * 1e6
        details = {"nodes": kernel.nodes, "GFLOP/s": kernel.gflops, "GB/s": kernel.gbps}
        place = {"ph": "X", "pid": 1, "tid": 1, "ts": now, "dur": duration}
        events.append({"name": name, **place, "args": details})
        now += duration
    return events
