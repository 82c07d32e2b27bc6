"""One row times weights that are not in cache, where the time goes to fetching them.

    for each panel in the first half of a thread's share, and its partner in the second half:
        for each step in depth:
            sums[both] += row[step] * panel[step]

A core fetches two distant runs of memory more quickly than one. Each panel has sums of its own, so its
partner makes no difference to its result.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphkiln.targets.cpu.emit import Function, Int, Pointer
from graphkiln.targets.cpu.emit.conversions import memory_type
from graphkiln.targets.cpu.isa.machine import CACHE_LINE
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.matmul.tile import Accumulators, Prefetch, add_products
from graphkiln.targets.cpu.kernels.writer import Writer

_DISTANCE = 2048  # bytes ahead of the arithmetic: about what arrives while one fetch is under way


def multiply_lone_row(
    k: Writer, tile: Microkernel, row: Pointer, weights: Pointer, steps: Int
) -> Iterator[tuple[Int, Pointer]]:
    """A unit is a panel. Yields each one's number and its sums."""
    tile = replace(tile, rows=1, splits_sums=tile.panel_rows == 1)
    sums, pitch = k.scratch(2 * tile.width, tile.dtype), steps * (tile.panel_rows * tile.width)
    half = (k.last - k.first + 1) >> 1
    for panel in k.range(k.first, k.first + half):
        count = (panel + half < k.last).select(2, 1)
        for case in k.switch(count, [2, 1]):
            panels = (weights + (panel + n * half) * pitch for n in range(case))
            k.call(k.unit.shared(_lone_row, tile, case), sums, steps, *panels, *[row] * case)
        for n in k.range(count):
            yield panel + n * half, sums + n * tile.width


def _lone_row(f: Function, tile: Microkernel, count: int) -> None:
    """The row is given again for each panel, or LLVM would load it once and run out of registers."""
    sums, steps = f.pointer_parameter(tile.dtype), f.integer_parameter()
    panels = [f.pointer_parameter(memory_type(tile.panel_dtype)) for _ in range(count)]
    rows = [[f.pointer_parameter(tile.dtype)] for _ in panels]
    totals = [_accumulators(tile, panel) for panel in panels]
    add_products(totals, rows, panels, steps)
    for index, total in enumerate(totals):
        total.store(sums + index * tile.width)


def _accumulators(tile: Microkernel, panel: Pointer) -> Accumulators:
    """Prefetch only where the core would not look far enough ahead by itself: elsewhere it is in the way."""
    f, size = panel.f, tile.panel_dtype.itemsize
    ahead = Prefetch(f.pointer(panel.address + _DISTANCE), tile.width * size)
    if f.machine.vector_bytes < CACHE_LINE:
        is_plain = tile.panel_rows == 1 and size == 4  # few instructions to a cache line
        return Accumulators(f, tile, None if is_plain else ahead, lines_per_fetch=1)
    return Accumulators(f, tile, ahead if size >= 4 else None)
