"""Gives a launch's kernels their memory and sizes, so that they are ready to run."""

from __future__ import annotations

from typing import Any

import torch

from graphkiln.errors import InputError
from graphkiln.ir import Dim, dims
from graphkiln.schedule.expressions import Buffer
from graphkiln.targets.gpu.device import Action, Device
from graphkiln.targets.gpu.faults import Faults
from graphkiln.targets.gpu.launches import Code, Launch, Varying, with_parts
from graphkiln.targets.gpu.memory import Memory
from graphkiln.targets.gpu.policy import Measure, Tiling
from graphkiln.targets.gpu.writer import NARROW_LIMIT, PARTS, Argument, Fault, KernelSource, Listed


class SizeTable:
    """Memory for what kernels have `Listed`. `entries` says what belongs in each of its first words."""

    def __init__(self, device: Device, varying: Varying, most_words: int) -> None:
        self.varying, self.words = varying, device.allocate(8 * most_words).view(torch.int64)
        self.entries: list[Dim] = []
        self._rows: dict[tuple[Dim, ...], Any] = {}

    def row(self, numbers: tuple[Dim, ...]) -> Any:
        if numbers not in self._rows:
            self._rows[numbers] = self.words[len(self.entries) :]
            self.entries += [*numbers, *[0] * (len(numbers) % 2)]  # every pointer is aligned to 16 bytes
        return self._rows[numbers]


class Binder:
    def __init__(self, device: Device, memory: Memory, faults: Faults) -> None:
        self.device, self.memory, self._faults = device, memory, faults

    def tiling(self, launch: Launch, sizes: Measure, *, has_data: bool = True) -> Tiling:
        """`has_data` says whether the launch's operands are in memory, at these sizes."""
        return launch.fitted(launch.choose(sizes), self.device.spills)

    def actions(
        self, launch: Launch, tiling: Tiling, sizes: Measure, table: SizeTable | None = None
    ) -> list[Action]:
        calls = self._calls(launch.code(tiling), tiling, sizes, None)
        wide = any(_needs_wide_offsets(argument) for *_, arguments in calls for argument in arguments)
        if wide or table:
            code = launch.code(tiling, wide=wide, varying=table.varying if table else frozenset())
            calls = self._calls(code, tiling, sizes, table)
        return [self.device.launcher(*call) for call in calls]

    def _calls(
        self, code: Code, tiling: Tiling, sizes: Measure, table: SizeTable | None
    ) -> list[tuple[KernelSource, int, list[Any]]]:
        measure = with_parts(sizes, tiling)
        grids = [(written, measure(written.programs)) for written in code.kernels]
        for (source, _, _), programs in grids:
            if programs > (limit := self.device.machine.most_programs(source.warps)):
                raise InputError(
                    f"the kernel {source.name} would need {programs} programs, and this GPU allows {limit}"
                )
        scratch = self.memory.scratch(code.scratch, measure)

        def value(argument: Argument) -> Any:
            if isinstance(argument, Buffer):
                return scratch[argument] if argument in scratch else self.memory.elements(argument)
            if isinstance(argument, Fault):
                return self._faults.words_of(argument)
            if isinstance(argument, Listed):
                assert table
                return table.row(tuple(dims.substitute(x, {PARTS: tiling.parts}) for x in argument.numbers))
            return (measure(argument) + (1 << 63)) % (1 << 64) - (1 << 63)  # as int64 arithmetic wraps

        return [(x.source, programs, [*map(value, x.arguments)]) for x, programs in grids if programs > 0]


def _needs_wide_offsets(argument: Any) -> bool:
    """An argument is a size or a vector."""
    return (abs(argument) if isinstance(argument, int) else len(argument)) >= NARROW_LIMIT
