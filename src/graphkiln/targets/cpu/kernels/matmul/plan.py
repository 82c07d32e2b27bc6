"""How a product is cut up to suit the caches. None of these choices changes a result.

          columns                       A tile is a microkernel's rows against one panel.
       | panel | panel |                A block is some tiles, which share each fetch of a panel.
slab   |#######|       |   depth        A slab is as much of a panel as stays in the second cache.
slab   |       |       |
"""

from __future__ import annotations

import math
from typing import NamedTuple

from graphkiln.ir import Dim, dims
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.isa.microkernel import Microkernel

MOST_NARROW_ROWS = 4  # with more, it is quicker to widen a slab once than to do so in each tile
_TILES_IN_LARGE_BLOCK = 48  # fetching or widening a panel is then a small share of its work
_TILES_IN_MIDDLE_BLOCK = 12  # for narrow panels: they read the rows often, which must then stay cached
_TILES_IN_SMALL_BLOCK = 4  # if the weights stay cached, so that the rows stay in the first cache
_TILES_TO_OWN = 8  # with fewer, a thread would wait for the weights, all of which it must then read
_BUSY_SUMS = 8  # with fewer in a tile, its two multipliers wait for their own results
_SHALLOW_DEPTH = 128  # below this, passing the sums through memory is a large share of a tile's work


class Plan(NamedTuple):
    tiles: Dim
    panels: Dim
    block_tiles: int  # at most
    extent: Dim  # what slabs divide: the taps, or the steps of the only tap
    slab: int
    prefetches: bool  # the next slab of weights
    wide: Microkernel | None  # what many rows take, on a slab that has been widened for it
    lent_rows: Dim  # that the last tile takes over from the one before it
    is_shallow: bool  # then an epilogue may take its sums straight from the registers

    @property
    def has_slabs(self) -> bool:
        return not dims.known_le(self.extent, self.slab)

    def blocks(self, threads: Dim) -> Dim:
        """If each thread has whole blocks, it finds in its own cache the rows that it wrote a layer ago."""
        fewest = dims.ceil_div(self.tiles, self.block_tiles)
        # More blocks would each widen the weights again, and small ones are many already.
        if self.wide or self.block_tiles <= _TILES_TO_OWN:
            return fewest
        owners = dims.clamp(self.tiles // _TILES_TO_OWN, 1, threads)
        return dims.ceil_div(fewest, owners) * owners


def plan_product(
    machine: Machine, microkernel: Microkernel, rows: Dim, columns: Dim, steps: Dim, taps: int = 1
) -> Plan:
    """`steps` is the depth of one tap, in the microkernel's steps."""
    room = machine.l2_bytes // 4  # for weights; rows and results need the rest
    panels = dims.ceil_div(columns, microkernel.width)
    step_bytes = microkernel.panel_rows * microkernel.width * microkernel.panel_dtype.itemsize
    stays_cached = dims.known_le(taps * steps * step_bytes * panels, room)
    # A single element is widened in registers for almost nothing, if other pipes do it or it is done seldom.
    is_cheap = microkernel.elements == 1 and (machine.has_addition_pipes or stays_cached or taps > 1)
    wide = None if is_cheap or dims.known_le(rows, MOST_NARROW_ROWS) else microkernel.widened
    unit = 1  # steps that cannot be parted
    if wide:
        unit = max(1, wide.elements // microkernel.elements)
        wide_rows = microkernel.elements * wide.panel_rows // wide.elements
        step_bytes = max(step_bytes, wide_rows * wide.width * wide.panel_dtype.itemsize)
    extent = taps if taps > 1 else steps
    slab = max(1, room // step_bytes // (max(nominal(steps), 1) if taps > 1 else 1))
    if isinstance(extent, int) and extent > slab:
        slab = math.ceil(extent / math.ceil(extent / slab))  # as many slabs, but even ones
    slab += -slab % unit
    shares_little = stays_cached and not wide
    block_tiles = _TILES_IN_LARGE_BLOCK if wide or machine.tile_vectors > 2 else _TILES_IN_MIDDLE_BLOCK
    is_short = dims.known_le(taps * steps * microkernel.words, _SHALLOW_DEPTH)
    return Plan(
        tiles=dims.ceil_div(rows, microkernel.rows),
        panels=panels,
        block_tiles=_TILES_IN_SMALL_BLOCK if shares_little else block_tiles,
        extent=extent,
        slab=slab,
        prefetches=not stays_cached,
        wide=wide,
        lent_rows=_lent_rows(microkernel, rows),
        is_shallow=shares_little and is_short and not dims.known_le(rows, microkernel.rows - 1),
    )


def _lent_rows(microkernel: Microkernel, rows: Dim) -> Dim:
    """A short last tile takes as long as a busy one, so 6 and 2 rows are better done as 4 and 4."""
    busy = -(-_BUSY_SUMS // microkernel.vectors)
    if microkernel.vectors != 2 or microkernel.rows <= busy:
        return 0
    last = (rows + microkernel.rows - 1) % microkernel.rows + 1
    return dims.clamp(busy - last, 0, microkernel.rows - busy) * dims.less(microkernel.rows, rows)
