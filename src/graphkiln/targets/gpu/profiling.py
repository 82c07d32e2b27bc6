"""Times each launch of a run on the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from graphkiln.runtime.profile import KernelProfile, Profile
from graphkiln.schedule.steps import Kernel, traffic
from graphkiln.targets.gpu.device import Action, Device
from graphkiln.targets.gpu.launches import Launch
from graphkiln.targets.gpu.memory import Memory
from graphkiln.targets.gpu.policy import Measure

_MAX_REPEATS = 32
# For each processor: enough to outrun any cache, and to keep it busy.
_PEAK_BYTES, _PEAK_ROWS = 2 << 20, 128
_PEAK_SIDE = 2048


class Profiler:
    """A launch is repeated in a graph, since starting it from Python can take longer than it runs."""

    def __init__(self, device: Device, memory: Memory, runs: int) -> None:
        self._device, self._memory, self._repeats = device, memory, min(runs, _MAX_REPEATS)
        self._totals: dict[Launch, tuple[float, ...]] = {}

    def time(self, launch: Launch, actions: Sequence[Action], sizes: Measure) -> None:
        if not actions:
            return
        with self._memory.restoring(launch.writes):  # a scatter may add to what is there
            seconds = self._device.seconds(actions, self._repeats)
        moved = sizes(traffic(launch.step)) if isinstance(launch.step, Kernel) else 0
        figures = zip(
            self._totals.get(launch, (0, 0, 0)), (seconds, sizes(launch.operations), moved), strict=True
        )
        self._totals[launch] = tuple(map(sum, figures))

    def finish(self) -> Profile:
        kernels = tuple(KernelProfile(x.name, x.step.origin, *figures) for x, figures in self._totals.items())
        return Profile(sum(x.seconds for x in kernels), kernels, 1, *_peaks(self._device), self._device.name)


def _peaks(device: Device) -> tuple[float, float]:
    """What torch reaches in a float32 product and in a copy, in GFLOP/s and GB/s."""
    rows, size = _PEAK_ROWS * device.machine.processors, _PEAK_BYTES * device.machine.processors
    a, b, c = (
        torch.ones(n, _PEAK_SIDE, dtype=torch.float32, device=device.place) for n in (rows, _PEAK_SIDE, rows)
    )
    source, copy = device.allocate(size), device.allocate(size)
    product = device.shortest(lambda: torch.mm(a, b, out=c))
    copying = device.shortest(lambda: copy.copy_(source))
    return 2 * rows * _PEAK_SIDE**2 / product / 1e9, 2 * size / copying / 1e9
