"""Turns the steps of a schedule that run on the device into Triton source."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from graphkiln.ir import Dim, Symbol, dims
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.liveness import plan_storage
from graphkiln.schedule.steps import Kernel, Repeat, Schedule, Spread, Step, flattened
from graphkiln.targets.gpu.kernels.elementwise import Elementwise
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.policy import GpuRoutine, Measure, Tiling
from graphkiln.targets.gpu.writer import PARTS, Fault, KernelSource, Writer, Written

Varying = frozenset[Symbol]  # sizes that depend on these are read from memory, and are not arguments

_PRIVATE_ALIGNMENT = 16  # elements
_SPREAD_TILING = Tiling(warps=8)


class Code(NamedTuple):
    kernels: list[Written]  # in order
    scratch: list[Buffer]  # they last only from the first of these kernels to the last


class Launch:
    """A kernel or a spread. Its source for each tiling and width of offsets is written when first needed."""

    def __init__(self, step: Kernel | Spread, machine: Machine, private: Sequence[Buffer] = ()) -> None:
        self.step, self._machine = step, machine
        self._code: dict[tuple[Tiling, bool, Varying], Code] = {}
        programs = sum(tasks.count for tasks in step.groups) if isinstance(step, Spread) else 0
        # Each has a row for every program.
        self._private = {buffer: Buffer(buffer.dtype, (programs, _room(buffer))) for buffer in private}

    @property
    def name(self) -> str:
        return "recurrence" if isinstance(self.step, Spread) else _name(self.step)

    @property
    def writes(self) -> list[Buffer]:
        return [x for step in flattened([self.step]) for x in step.writes if x not in self._private]

    @property
    def faults(self) -> list[Fault]:
        """What it can report, which is the same for every tiling."""
        (written,) = self.code(self.tilings[0]).kernels
        return [x for x in written.arguments if isinstance(x, Fault)]

    @property
    def tilings(self) -> Sequence[Tiling]:
        if isinstance(self.step, Spread):
            return (_SPREAD_TILING,)
        return _routine(self.step).tilings(self.step, self._machine)

    @property
    def can_split(self) -> bool:
        return isinstance(self.step, Kernel) and _routine(self.step).split(self.step) is not None

    @property
    def operations(self) -> Dim:
        return _routine(self.step).operations(self.step) if isinstance(self.step, Kernel) else 0

    def choose(self, measure: Measure) -> Tiling:
        if isinstance(self.step, Spread):
            return _SPREAD_TILING
        return _routine(self.step).choose(self.step, self._machine, measure)

    def candidates(self, measure: Measure) -> list[Tiling]:
        """For tuning. They include what `choose` gives."""
        found, kernel = [self.choose(measure)], self.step
        if isinstance(kernel, Kernel):
            for tiling in _routine(kernel).worth_timing(kernel, self._machine, measure):
                parts = _routine(kernel).filling(kernel, self._machine, measure, tiling).parts
                found += [tiling._replace(parts=n) for n in ((1, parts, 2 * parts) if parts > 1 else (1,))]
        return list(dict.fromkeys(found))

    def lighter(self, tiling: Tiling) -> Iterator[Tiling]:
        return (_routine(self.step) if isinstance(self.step, Kernel) else GpuRoutine()).lighter(tiling)

    def fitted(self, tiling: Tiling, spills: Callable[[KernelSource], int]) -> Tiling:
        """The tiling itself, or if its kernel spills registers, the first lighter one that does not."""
        tried: dict[Tiling, int] = {}
        for option in (tiling, *self.lighter(tiling)):
            tried[option] = spills(self.code(option).kernels[0].source)
            if not tried[option]:
                break
        return min(tried, key=tried.__getitem__)

    def code(self, tiling: Tiling, *, wide: bool = False, varying: Varying = frozenset()) -> Code:
        """Its sizes are for `with_parts` to measure, since one code serves any number of parts above 1."""
        key = tiling._replace(parts=min(tiling.parts, 2)), wide, varying
        if key not in self._code:
            self._code[key] = self._write(tiling, wide, varying)
        return self._code[key]

    def _write(self, tiling: Tiling, wide: bool, varying: Varying) -> Code:
        if isinstance(self.step, Spread):
            k = Writer(self._machine, wide=wide)
            k.warps = tiling.warps
            self._write_spread(k, self.step)
            return Code([k.finish(self.name, varying)], [*self._private.values()])
        if tiling.parts == 1:
            return Code([self._write_kernel(self.step, tiling, wide, varying)], [])
        halves = _routine(self.step).split(self.step)
        assert halves
        share, join = halves
        pairs = (share, tiling), (join, _routine(join).tilings(join, self._machine)[0])
        return Code([self._write_kernel(*pair, wide, varying) for pair in pairs], share.writes)

    def _write_kernel(self, kernel: Kernel, tiling: Tiling, wide: bool, varying: Varying) -> Written:
        k = Writer(self._machine, wide=wide, is_split=tiling.parts > 1)
        k.warps = tiling.warps
        _routine(kernel).write(k, kernel, tiling)
        return k.finish(_name(kernel), varying)

    def _write_spread(self, k: Writer, spread: Spread) -> None:
        with k.programs(sum(tasks.count for tasks in spread.groups)) as (program,):
            for buffer, rows in self._private.items():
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


def with_parts(measure: Measure, tiling: Tiling) -> Measure:
    if tiling.parts == 1:
        return measure
    return lambda dim: measure(dims.substitute(dim, {PARTS: tiling.parts}))


def _name(kernel: Kernel) -> str:
    return re.sub("(?<=.)([A-Z])", r"_\1", type(_routine(kernel)).__name__).lower()


def _routine(kernel: Kernel) -> GpuRoutine:
    return kernel.routine if isinstance(kernel.routine, GpuRoutine) else Elementwise()


def _room(buffer: Buffer) -> int:
    most = math.prod(dims.bounds(size)[1] for size in buffer.shape)
    return -(-most // _PRIVATE_ALIGNMENT) * _PRIVATE_ALIGNMENT
