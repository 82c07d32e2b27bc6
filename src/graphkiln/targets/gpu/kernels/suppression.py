"""Non-maximum suppression.

each program takes one class of one image; until enough boxes are kept, or none is waiting:
    sweep the waiting boxes:  strike out those that overlap the last kept one, and find the best of the rest
    keep that one
a running total of the counts then gives each class its place in the list
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from graphkiln.ir import DType, Node, dims
from graphkiln.ops.detection import NonMaxSuppression
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, Read
from graphkiln.targets.gpu import functions
from graphkiln.targets.gpu.conversions import literal
from graphkiln.targets.gpu.kernels.elementwise import elements
from graphkiln.targets.gpu.kernels.rows import Reduction, RunningTotal
from graphkiln.targets.gpu.policy import GpuRoutine, Tiling, lowers
from graphkiln.targets.gpu.tile import Side, Tile
from graphkiln.targets.gpu.writer import Writer

_BOXES = 1024  # in each round of a sweep
_REAL = DType.FLOAT32


class Suppression(GpuRoutine):
    """A box is waiting while its score is not NaN. The scores are a copy, which is also the first result."""

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        (scores, *corners, limit, overlap), (_, chosen, counts) = kernel.operands, kernel.results
        count, whole = k.size(scores.shape[2], "box_count"), k.index_type
        with k.programs(*counts.shape) as group:
            most, threshold = (Tile(k).value(x) for x in (limit, overlap))
            kept, last = k.variable("kept", literal(0, whole)), k.variable("last", literal(-1, whole))
            rounds = k.variable("rounds", f"tl.minimum({most}, {count})")
            with k.block(f"while {kept} < {rounds}"):
                newest = k.let("newest", f"{last} + tl.arange(0, 1)")
                is_any_kept = k.let("is_any_kept", f"{newest} >= 0")
                box = _corners(k, Side(2, 1, [newest], is_any_kept), group, corners)
                top = k.variable("top", literal(-math.inf, _REAL, (_BOXES,)))
                at = k.variable("at", literal(-1, whole, (_BOXES,)))
                with k.sweep(scores.shape[2], _BOXES) as block:
                    side = Side.block(k, "box", 2, scores.shape[2:], block, _BOXES)
                    (number,), score = side.coordinates, Tile(k, side, leading=group).filled(scores, math.nan)
                    overlaps = f"{_overlap(k, _corners(k, side, group, corners), box)} > {threshold}"
                    is_out = k.let("is_out", f"{is_any_kept} & (({number} == {last}) | ({overlaps}))")
                    struck = Tile(k, side, leading=group).restrict(is_out)
                    struck.store(scores, Formula.filled(scores.shape, math.nan, _REAL))
                    is_waiting = k.let("is_waiting", f"({score} == {score}) & ({is_out} == 0)")
                    is_better = k.let("is_better", f"{is_waiting} & (({at} < 0) | ({score} > {top}))")
                    k.line(f"{top} = tl.where({is_better}, {score}, {top})")
                    k.line(f"{at} = tl.where({is_better}, {number}, {at})")
                k.line("tl.debug_barrier()")
                is_best = k.let("is_best", f"({at} >= 0) & ({top} == tl.max({top}, 0))")
                k.line(f"{last} = tl.min(tl.where({is_best}, {at}, {count}), 0)")
                with k.block(f"if {last} < {count}"):
                    Tile(k, leading=[*group, kept]).put(chosen, last)
                    k.line(f"{kept} += 1")
                k.line(f"{rounds} = tl.where({last} < {count}, {rounds}, 0)")
            Tile(k, leading=group).put(counts, kept)


def _corners(k: Writer, side: Side, group: Sequence[str], corners: Sequence[Formula]) -> list[str]:
    return list(map(Tile(k, side, leading=group).value, corners))


def _overlap(k: Writer, a: Sequence[str], b: Sequence[str]) -> str:
    """The area that two boxes share, over the area that they cover."""
    higher, lower = (partial(functions.apply, k, name, _REAL) for name in ("max", "min"))
    spans = (k.let("span", f"{lower(a[n + 2], b[n + 2])} - {higher(a[n], b[n])}") for n in range(2))
    shared = k.let("shared", " * ".join(higher(span, literal(0, _REAL, (1,))) for span in spans))
    areas = [k.let("area", f"({x[2]} - {x[0]}) * ({x[3]} - {x[1]})") for x in (a, b)]
    return functions.apply(k, "div", _REAL, shared, k.let("covered", f"{areas[0]} + {areas[1]} - {shared}"))


class Listing(GpuRoutine):
    """Operands: each class's kept boxes, their count, and the count up to and including that class."""

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        (chosen, counts, ends), (rows,) = kernel.operands, kernel.results
        with elements(k, chosen.shape) as side:
            tile, (*group, rank) = Tile(k, side), side.coordinates
            count = tile.value(counts)
            row = k.let("row", f"{tile.value(ends)} - {count} + {rank}")
            there = Tile(k, side._replace(coordinates=[row])).restrict(f"({rank} < {count})")
            for field, value in enumerate([*group, tile.value(chosen)]):
                there.put(rows.narrowed(1, field, 1), k.let("field", f"tl.cast({value}, tl.int64)"))


@lowers(NonMaxSuppression)
def _lower_suppression(s: Scheduler, node: Node) -> Formula:
    boxes, scores, limit, overlap, floor = map(s.store, node.inputs)
    batch, classes, count = shape = scores.shape
    is_low = apply("le", scores, floor.viewed((1, 1, 1)))
    waiting = s.copy(apply("select", is_low, Formula.filled(shape, math.nan, _REAL), scores))
    corners = [boxes.narrowed(2, field, 1).viewed((batch, 1, count)).broadcast(shape) for field in range(4)]
    chosen, counts = s.allocate(DType.INT64, shape), s.allocate(DType.INT64, (batch, classes))
    s.launch(Suppression(), [waiting, *corners, limit, overlap], waiting, chosen, counts)

    listed = counts.viewed((batch * classes,))
    ends, total = s.allocate(DType.INT64, listed.shape), s.allocate(DType.INT64, (1,))
    rows = s.allocate(DType.INT64, (dims.product(shape), 3))
    s.launch(RunningTotal([0], (), "add"), [listed], ends)
    by_class = (x.viewed((batch, classes, 1)).broadcast(shape) for x in (counts, ends))
    s.launch(Listing(), [chosen, *by_class], rows)
    s.launch(Reduction([0], (), "add"), [listed], total)
    s.steps.append(Read((node.op.count,), total))
    return rows.narrowed(0, 0, node.op.count)
