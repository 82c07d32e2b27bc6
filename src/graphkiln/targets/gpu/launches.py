"""Turns the steps of a schedule that run on the device into Triton source."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from graphkiln.ir import Dim, dims
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.liveness import plan_storage
from graphkiln.schedule.steps import Kernel, Repeat, Schedule, Spread, Step, flattened
from graphkiln.targets.gpu.kernels.elementwise import Elementwise
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.policy import GpuRoutine, Measure, Tiling
from graphkiln.targets.gpu.writer import Fault, Writer, Written

_PRIVATE_ALIGNMENT = 16  # elements
_SPREAD_TILING = Tiling(warps=8)


class Launch:
    """A kernel or a spread. Its source for each tiling and width of offsets is written when first needed."""

    def __init__(self, step: Kernel | Spread, machine: Machine, private: Sequence[Buffer] = ()) -> None:
        self.step, self._machine = step, machine
        self._written: dict[tuple[Tiling, bool], Written] = {}
        programs = sum(tasks.count for tasks in step.groups) if isinstance(step, Spread) else 0
        # Each has a row for every program.
        self.scratch = {buffer: Buffer(buffer.dtype, (programs, _room(buffer))) for buffer in private}

    @property
    def writes(self) -> list[Buffer]:
        results = (buffer for step in flattened([self.step]) for buffer in step.writes)
        return [*results, *self.scratch.values()]

    @property
    def faults(self) -> list[Fault]:
        """What it can report, which is the same for every tiling."""
        return [x for x in self.written(self.tilings[0]).arguments if isinstance(x, Fault)]

    @property
    def tilings(self) -> Sequence[Tiling]:
        if isinstance(self.step, Spread):
            return (_SPREAD_TILING,)
        return _routine(self.step).tilings(self.step, self._machine)

    def choose(self, measure: Measure) -> Tiling:
        if isinstance(self.step, Spread):
            return _SPREAD_TILING
        return _routine(self.step).choose(self.step, self._machine, measure)

    def written(self, tiling: Tiling, *, wide: bool = False) -> Written:
        if (tiling, wide) not in self._written:
            k, step = Writer(self._machine, wide=wide), self.step
            k.warps = tiling.warps
            if isinstance(step, Kernel):
                _routine(step).write(k, step, tiling)
                name = re.sub("(?<=.)([A-Z])", r"_\1", type(_routine(step)).__name__).lower()
            else:
                self._write_spread(k, step)
                name = "recurrence"
            self._written[tiling, wide] = k.finish(name)
        return self._written[tiling, wide]

    def _write_spread(self, k: Writer, spread: Spread) -> None:
        with k.programs(sum(tasks.count for tasks in spread.groups)) as (program,):
            for buffer, rows in self.scratch.items():
                own_row = f"{k.pointer(rows)} + {program} * {k.size(rows.shape[1])}"
                k.private[buffer] = k.let("private", own_row)
            start: Dim = 0
            for tasks in spread.groups:
                index = k.counters[tasks.index] = k.let("task", f"{program} - {k.size(start)}")
                with k.block(f"if ({index} >= 0) & ({index} < {k.size(tasks.count)})"):
                    self._write_steps(k, tasks.body)
                start = start + tasks.count

    def _write_steps(self, k: Writer, steps: Sequence[Step]) -> None:
        alone = self._machine._replace(processors=1)
        for step in steps:
            if isinstance(step, Repeat):
                with k.loop("step", k.size(step.count, "steps")) as k.counters[step.index]:
                    self._write_steps(k, step.body)
            else:
                assert isinstance(step, Kernel)
                routine = _routine(step)
                routine.write(k, step, routine.choose(step, alone, lambda dim: dims.bounds(dim)[1]))


def plan_launches(schedule: Schedule, machine: Machine) -> dict[Step, Launch]:
    private, launches = plan_storage(schedule).private, dict[Step, Launch]()

    def visit(steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Kernel):
                launches[step] = Launch(step, machine)
            elif isinstance(step, Spread):
                launches[step] = Launch(step, machine, private[step])
            else:
                for block in step.blocks:
                    visit(block)

    visit(schedule.steps)
    return launches


def _routine(kernel: Kernel) -> GpuRoutine:
    return kernel.routine if isinstance(kernel.routine, GpuRoutine) else Elementwise()


def _room(buffer: Buffer) -> int:
    most = math.prod(dims.bounds(size)[1] for size in buffer.shape)
    return -(-most // _PRIVATE_ALIGNMENT) * _PRIVATE_ALIGNMENT
