"""Where a run's time goes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from graphkiln.runtime.artifact import KernelInfo

_STREAMED_BYTES = 256 << 20  # more than any core's share of a cache


@dataclass(frozen=True)
class KernelProfile:
    """One kernel's share of a run, summed over the trips of any loop that it is in.

    A Winograd kernel counts the operations of the direct method, and so can pass the peak.
    """

    kind: str
    nodes: tuple[str, ...]
    seconds: float
    operations: float
    bytes: float

    @property
    def gflops(self) -> float:
        return self.operations / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gbps(self) -> float:
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True)
class Profile:
    """`print` shows it as a table. The peaks are one core's, measured on this machine."""

    seconds: float
    kernels: tuple[KernelProfile, ...]
    threads: int
    peak_gflops: float
    peak_gbps: float  # from memory, which a kernel whose data is in cache can pass

    def share_of_peak(self, kernel: KernelProfile) -> float:
        """Against whichever limit it is nearer to. Data that moves faster than memory can is in a cache."""
        arithmetic, traffic = kernel.gflops / self.peak_gflops, kernel.gbps / self.peak_gbps
        if traffic > self.threads:
            return arithmetic / self.threads or 1.0
        return max(arithmetic, traffic) / self.threads

    def __str__(self) -> str:
        lines = [f"{'ms':>9} {'GFLOP/s':>8} {'GB/s':>6} {'peak':>5}  {'kernel':15} nodes"]
        totals: defaultdict[str, float] = defaultdict(float)
        for kernel in self.kernels:
            totals[kernel.kind] += kernel.seconds
            others = f", +{len(kernel.nodes) - 2}" if len(kernel.nodes) > 2 else ""
            nodes = ", ".join(kernel.nodes[:2]) + others
            rates = f"{kernel.gflops:8.1f} {kernel.gbps:6.1f} {self.share_of_peak(kernel):5.0%}"
            lines.append(f"{kernel.seconds * 1e3:9.4f} {rates}  {kernel.kind:15} {nodes}")
        slowest_first = sorted(totals, key=lambda kind: -totals[kind])
        by_kind = ", ".join(f"{kind} {totals[kind] * 1e3:.3g}" for kind in slowest_first)
        lines.append(f"{self.seconds * 1e3:9.4f} in all: {by_kind}")
        peaks = f"{self.peak_gflops:.0f} GFLOP/s and {self.peak_gbps:.0f} GB/s"
        lines.append(f"{self.threads} thread(s), each with a peak of {peaks}")
        return "\n".join(lines)


def kernel_profiles(
    kernels: Sequence[KernelInfo], means: Sequence[Sequence[float]]
) -> tuple[KernelProfile, ...]:
    """Kernels that ran side by side count each thread's time, so they share out their container's instead."""
    profiles: list[KernelProfile] = []
    for info, (seconds, operations, traffic) in zip(kernels, means, strict=True):
        if not info.parts:
            profiles.append(KernelProfile(info.kind, info.nodes, seconds, operations, traffic))
            continue
        parts = profiles[-info.parts :]
        scale = seconds / (sum(part.seconds for part in parts) or 1)
        profiles[-info.parts :] = [replace(part, seconds=part.seconds * scale) for part in parts]
    return tuple(profiles)


@cache
def memory_gbps() -> float:
    block, best = np.ones(_STREAMED_BYTES // 4, np.int32), float("inf")
    for _ in range(3):
        start = time.perf_counter()
        block.max()
        best = min(best, time.perf_counter() - start)
    return _STREAMED_BYTES / best / 1e9
