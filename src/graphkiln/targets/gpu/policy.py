"""What a routine is on a GPU, and the table of operators that have one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from graphkiln.ir import Dim, Op
from graphkiln.schedule.scheduler import Lowering
from graphkiln.schedule.steps import Kernel, Routine
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.writer import Writer

Measure: TypeAlias = Callable[[Dim], int]

LOWERINGS: dict[type[Op], Lowering] = {}

_MOST_WARPS = 16  # of 64 threads, they are the largest program that any GPU takes


class Tiling(NamedTuple):
    """How much of a result one program computes, and how far it goes in each round of its loop.

    With several `parts`, that many programs share the rounds, and a second kernel joins their results.
    """

    rows: int = 1
    columns: int = 1
    depth: int = 1
    warps: int = 4
    parts: int = 1
    features: int = 256  # the most that a program of attention sums; others repeat its scores for the rest


class GpuRoutine(Routine):
    def tilings(self, kernel: Kernel, machine: Machine) -> Sequence[Tiling]:
        """All that `choose` may give, but for their parts."""
        return (Tiling(),)

    def choose(self, kernel: Kernel, machine: Machine, measure: Measure) -> Tiling:
        """The tiling for the sizes of one run."""
        return self.filling(kernel, machine, measure, self.tilings(kernel, machine)[0])

    def filling(self, kernel: Kernel, machine: Machine, measure: Measure, tiling: Tiling) -> Tiling:
        """In as many parts as keep every processor busy, if it can be split and that is worth a launch."""
        return tiling

    def worth_timing(self, kernel: Kernel, machine: Machine, measure: Measure) -> Sequence[Tiling]:
        """The tiles that tuning tries, each of them whole and in parts."""
        return self.tilings(kernel, machine)

    def operations(self, kernel: Kernel) -> Dim:
        """The multiplications and additions of its products, for a profile."""
        return 0

    def lighter(self, tiling: Tiling) -> Iterator[Tiling]:
        """What to try in turn, if a thread's share of a tile does not fit its registers."""
        yield tiling._replace(warps=min(2 * tiling.warps, _MOST_WARPS))

    def split(self, kernel: Kernel) -> tuple[Kernel, Kernel] | None:
        """A kernel that stores the results of each `PART`, and one that joins them in a fixed order."""
        return None

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        raise NotImplementedError


def shared_out(tiling: Tiling, machine: Machine, programs: int, most_parts: int) -> Tiling:
    """`programs` is how many there would be with one part."""
    wanted = -(-machine.processors // programs) if programs > 0 else 1
    return tiling._replace(parts=max(min(wanted, most_parts), 1))


def lowers(*ops: type[Op]) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


def power_of_two(size: int) -> int:
    """The least that is not below `size`, since the sides of a tile can have no other length."""
    return 1 << max(size - 1, 0).bit_length()
