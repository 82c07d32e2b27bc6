"""Any chain of elementwise functions, views and gathers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphkiln.ir import Dim, dims
from graphkiln.schedule.formulas import coalesced
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.gpu.policy import GpuRoutine, Tiling
from graphkiln.targets.gpu.tile import Side, Tile
from graphkiln.targets.gpu.writer import Writer

ELEMENTS = 1024  # for each program: 8 for each thread of four warps


@contextmanager
def elements(k: Writer, shape: Sequence[Dim]) -> Iterator[Side]:
    """Give each program a stretch of a tensor's elements."""
    with k.programs(dims.ceil_div(dims.product(shape), ELEMENTS)) as (block,):
        yield Side.block(k, "element", 0, shape, block, ELEMENTS)


class Elementwise(GpuRoutine):
    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        (result, x), _ = coalesced([*kernel.results, *kernel.operands], [kernel.results[0].order()])
        with elements(k, result.shape) as side:
            Tile(k, side).store(result, x)
