"""What a routine is on a GPU, and the table of operators that have one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from graphkiln.ir import Dim, Op
from graphkiln.schedule.scheduler import Lowering
from graphkiln.schedule.steps import Kernel, Routine
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.writer import Writer

Measure: TypeAlias = Callable[[Dim], int]

LOWERINGS: dict[type[Op], Lowering] = {}


class Tiling(NamedTuple):
    """How much of a result one program computes, and how far it goes in each round of its loop."""

    rows: int = 1
    columns: int = 1
    depth: int = 1
    warps: int = 4


class GpuRoutine(Routine):
    def tilings(self, kernel: Kernel, machine: Machine) -> Sequence[Tiling]:
        """All that `choose` may give."""
        return (Tiling(),)

    def choose(self, kernel: Kernel, machine: Machine, measure: Measure) -> Tiling:
        """The tiling for the sizes of one run."""
        return self.tilings(kernel, machine)[0]

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        raise NotImplementedError


def lowers(*ops: type[Op]) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


def power_of_two(size: int) -> int:
    """The least that is not below `size`, since the sides of a tile can have no other length."""
    return 1 << max(size - 1, 0).bit_length()
