"""Where a segment lies, and how long one is likely to be."""

from __future__ import annotations

from graphkiln.ir import Dim, dims
from graphkiln.schedule.formulas import Formula
from graphkiln.targets.cpu.emit import Int, Val
from graphkiln.targets.cpu.kernels.writer import Writer


def segment_bounds(k: Writer, offsets: Formula, segment: Int) -> tuple[Val, Val]:
    return k.address(offsets, [segment])[0], k.address(offsets, [segment + 1])[0]


def mean_length(rows: Dim, segments: Dim) -> Dim:
    return dims.ceil_div(rows, dims.maximum(segments, 1))
