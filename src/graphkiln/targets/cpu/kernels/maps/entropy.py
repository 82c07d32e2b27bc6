"""A number that differs on every run, for random operators that have no seed."""

from __future__ import annotations

from graphkiln.ir import DType, Node
from graphkiln.ops.entropy import Entropy
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer


class ClockReading(CpuRoutine):
    def write(self, k: Writer, kernel: Kernel) -> Work:
        """It waits for the clock to tick, so that no two readings are the same."""
        first = k.clock()
        with k.while_(lambda: k.clock().eq(first)):
            pass
        k.start_of(kernel.results[0])[0] = (first ^ (k.context.address << 20)).to(DType.UINT64)
        return Work(1, 1)


@lowers(Entropy)
def _lower_entropy(s: Scheduler, node: Node) -> Formula:
    result = s.allocate(DType.UINT64, ())
    s.launch(ClockReading(), [], result)
    return result
