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
_SHOWN_KERNELS = 20  # with the totals, they fill a screen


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
    """`print` shows the totals of each kind of kernel, then the slowest. `kernels` has all, in running order.

    The peaks are one core's, or the whole GPU's, measured on this machine.
    """

    seconds: float
    kernels: tuple[KernelProfile, ...]
    threads: int
    peak_gflops: float
    peak_gbps: float  # from memory, which a kernel whose data is in cache can pass
    gpu: str | None = None  # its name, if the kernels ran on one

    def share_of_peak(self, kernel: KernelProfile) -> float:
        """Against whichever limit it is nearer to. Data that moves faster than memory can is in a cache."""
        arithmetic, traffic = kernel.gflops / self.peak_gflops, kernel.gbps / self.peak_gbps
        if traffic > self.threads:
            return arithmetic / self.threads or 1.0
        return max(arithmetic, traffic) / self.threads

    def __str__(self) -> str:
        slowest = sorted(self.kernels, key=lambda kernel: -kernel.seconds)
        kinds: defaultdict[str, list[KernelProfile]] = defaultdict(list)
        for kernel in slowest:
            kinds[kernel.kind].append(kernel)
        totals = sorted(map(_summed, kinds.values()), key=lambda total: -total.seconds)
        heading = f"{'ms':>9} {'of run':>6} {'GFLOP/s':>8} {'GB/s':>6} {'peak':>5}  {'kind':15} "
        lines = [heading + "kernels", *(self._row(total, str(len(kinds[total.kind]))) for total in totals)]
        lines += [f"{self.seconds * 1e3:9.4f} in all", "", heading + "nodes of the slowest kernels"]
        for kernel in slowest[:_SHOWN_KERNELS]:
            others = f", +{len(kernel.nodes) - 2}" if len(kernel.nodes) > 2 else ""
            lines.append(self._row(kernel, ", ".join(kernel.nodes[:2]) + others))
        if rest := slowest[_SHOWN_KERNELS:]:
            lines.append(f"{_summed(rest).seconds * 1e3:9.4f} in {len(rest)} more")
        peaks = f"{self.peak_gflops:.0f} GFLOP/s and {self.peak_gbps:.0f} GB/s"
        return "\n".join(
            [*lines, "", f"{self.gpu or f'{self.threads} thread(s), each'} with a peak of {peaks}"]
        )

    def _row(self, kernel: KernelProfile, note: str) -> str:
        share = kernel.seconds / self.seconds if self.seconds else 0.0
        rates = f"{kernel.gflops:8.1f} {kernel.gbps:6.1f} {self.share_of_peak(kernel):5.0%}"
        return f"{kernel.seconds * 1e3:9.4f} {share:6.1%} {rates}  {kernel.kind:15} {note}"


def _summed(kernels: Sequence[KernelProfile]) -> KernelProfile:
    columns = zip(*((kernel.seconds, kernel.operations, kernel.bytes) for kernel in kernels), strict=True)
    return KernelProfile(kernels[0].kind, (), *map(sum, columns))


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
