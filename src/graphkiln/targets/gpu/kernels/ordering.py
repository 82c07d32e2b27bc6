"""Sorting, and the positions of true elements.

sort:  for run = 1, 2, 4...:  each element finds its place among two sorted runs, by bisecting the other
true elements:  a running count gives each one its place in the list
"""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import Dim, DType, Node, Symbol, dims
from graphkiln.ops import NonZero, Sort
from graphkiln.schedule.expressions import Load
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Assign, Kernel, Read, Repeat
from graphkiln.schedule.strides import inverse
from graphkiln.targets.gpu import functions
from graphkiln.targets.gpu.kernels.elementwise import elements
from graphkiln.targets.gpu.kernels.rows import Reduction, RunningTotal
from graphkiln.targets.gpu.policy import GpuRoutine, Tiling, lowers
from graphkiln.targets.gpu.tile import Tile
from graphkiln.targets.gpu.writer import Writer


@dataclass
class Merge(GpuRoutine):
    """Merges pairs of sorted runs of positions. Each finds its new place by bisecting the other run."""

    run_length: Dim
    bisections: Dim
    descending: bool

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        (keys, order), (merged,) = kernel.operands, kernel.results
        last, size, run = keys.rank - 1, k.size(keys.shape[-1]), k.size(self.run_length, "run")
        with elements(k, keys.shape) as side:

            def read(x: Formula, at: str) -> str:
                return Tile(k, side.at(last, at)).value(x)

            def precedes(a: str, b: str) -> str:
                a, b = (b, a) if self.descending else (a, b)
                less = functions.apply(k, "lt", keys.dtype, a, b)
                return f"({less} | (({a} == {a}) & ({b} != {b})))" if keys.dtype.is_float else less

            place = side.coordinates[last]
            position = read(order, place)
            key = read(keys, position)
            is_first = k.let("is_first", f"{place} // {run} % 2 == 0")
            start = k.let("start", f"tl.minimum(({place} // {run} ^ 1) * {run}, {size})")
            low, high = k.variable("low", start), k.variable("high", f"tl.minimum({start} + {run}, {size})")
            with k.loop("bisection", k.size(self.bisections, "bisections")):
                middle = k.let("middle", f"({low} + {high}) // 2")
                other = read(keys, read(order, k.let("probe", f"tl.minimum({middle}, {size} - 1)")))
                passes = f"tl.where({is_first}, {precedes(other, key)}, {precedes(key, other)} == 0)"
                is_after = k.let("is_after", f"({low} < {high}) & {passes}")
                k.line(f"{low} = tl.where({is_after}, {middle} + 1, {low})")
                k.line(f"{high} = tl.where({is_after}, {high}, {middle})")
            new_place = k.let("place", f"{place} - tl.where({is_first}, 0, {run}) + {low} - {start}")
            Tile(k, side.at(last, new_place)).put(merged, position)


@lowers(Sort)
def _lower_sort(s: Scheduler, node: Node) -> Formula:
    x, axis = s.store(node.inputs[0]), node.op.axis
    if x.shape[axis] == 1:
        return Formula.filled(node.output.shape, 0, DType.INT64)
    order = [*(other for other in range(x.rank) if other != axis), axis]
    keys = x.transposed(order)
    halves = s.allocate(DType.INT64, (2, *keys.shape))  # the old and the new order take turns in them
    s.write(Formula(keys.shape, Load(None, 0, (*[0] * (x.rank - 1), 1))), halves.item(0))
    level, run = Symbol("level", late=True), Symbol("run", 1, late=True)
    s.steps.append(Assign({run: 1}))
    with s.block() as steps:
        merge = Merge(run, level + 1, node.op.descending)
        s.launch(merge, [keys, halves.item(level % 2)], halves.item(1 - level % 2))
        steps.append(Assign({run: 2 * run}))
    s.steps.append(Repeat(level, keys.shape[-1], steps, dims.less(run, keys.shape[-1])))
    return halves.item(level % 2).narrowed(x.rank - 1, 0, node.op.count).transposed(inverse(order))


class Compaction(GpuRoutine):
    """Operands: flags, and how many are true up to each."""

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        (flags, counts), (positions,) = kernel.operands, kernel.results
        with elements(k, flags.shape) as side:
            tile = Tile(k, side)
            there = Tile(k, side.at(0, k.let("place", f"{tile.value(counts)} - 1")))
            there.restrict(tile.value(flags)).put(positions, side.coordinates[0])


@lowers(NonZero)
def _lower_non_zero(s: Scheduler, node: Node) -> Formula:
    flags = s.store(node.inputs[0])
    counts, positions = (s.allocate(DType.INT64, flags.shape) for _ in range(2))
    total = s.allocate(DType.INT64, (1,))
    s.launch(RunningTotal([0], (), "add"), [flags.cast(DType.INT64)], counts)
    s.launch(Compaction(), [flags, counts], positions)
    s.launch(Reduction([0], (), "add"), [flags.cast(DType.INT64)], total)
    s.steps.append(Read((node.op.count,), total))
    return positions.narrowed(0, 0, node.op.count)
