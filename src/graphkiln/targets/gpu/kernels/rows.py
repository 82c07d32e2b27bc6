"""Reductions, running totals, softmax and normalisation: all sweep along rows, a few to a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from graphkiln.ir import Dim, DType, Node, dims
from graphkiln.ops import Cumulative, Normalize, Reduce, Softmax
from graphkiln.ops.reductions import Combiner, identity_of
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.formulas import Formula, coalesced
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.schedule.strides import inverse, nominal
from graphkiln.targets.gpu import functions
from graphkiln.targets.gpu.conversions import literal, register
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.policy import GpuRoutine, Measure, Tiling, lowers, power_of_two, shared_out
from graphkiln.targets.gpu.tile import Side, Tile
from graphkiln.targets.gpu.writer import PART, PARTS, Writer

_TILE_ELEMENTS = 1024  # for each program: 8 for each thread of four warps
_LONGEST_HELD_ROW = 4096  # a row up to this length stays in registers between sweeps
_SHORT_COLUMN = 32
_LONG_ROW_TILING = Tiling(1, _TILE_ELEMENTS)
_FEWEST_SPLIT_ROUNDS = 16  # a shorter sweep is over before a second kernel could start
_LEAST_SHARE = 4  # of rounds, for each part


class Rows:
    """One program's rows. Each is made of all the positions along the routine's axes."""

    def __init__(self, k: Writer, routine: RowRoutine, kernel: Kernel, tiling: Tiling) -> None:
        self.k, self._tiling, self._limits = k, tiling, routine.limits
        shape = kernel.operands[0].shape
        kept = [axis for axis in range(len(shape)) if axis not in routine.axes]
        results = [extended(formula, shape) for formula in with_epilogue(kernel)]
        formulas, (self._split, _) = coalesced([*kernel.operands, *results], [kept, routine.axes])
        self.x, *self._positions, self.result, self.epilogue = formulas
        self.dtype, self.length = self.x.dtype, dims.product(self.x.shape[self._split :])

    @contextmanager
    def in_blocks(self) -> Iterator[None]:
        sizes, count = self.x.shape[: self._split], self._tiling.rows
        with self.k.programs(dims.ceil_div(dims.product(sizes), count)) as (block,):
            self.side = Side.block(self.k, "row", 0, sizes, block, count)
            yield

    def sweep(self) -> Iterator[Tile]:
        k, width = self.k, self._tiling.columns
        sizes = self.x.shape[self._split :]

        def tile(block: str) -> Tile:
            columns = Side.block(k, "column", self._split, sizes, block, width)
            return Tile(k, self.side, columns).within(self._positions, self._limits)

        if isinstance(self.length, int) and 0 < self.length <= width and not k.is_split:
            yield tile("0")
            return
        with k.sweep(self.length, width) as block:
            yield tile(block)

    def reduce(self, combine: Combiner, term: Callable[[Tile], str] | None = None) -> str:
        """A vector with a value for each row. By default the terms are the operand's elements."""
        k, identity = self.k, identity_of(combine, self.dtype)
        totals = k.variable("totals", literal(identity, self.dtype, self._tiling[:2]))
        for tile in self.sweep():
            if term is None:
                terms = tile.filled(self.x, identity)
            else:
                terms = k.let("term", f"tl.where({tile.mask}, {term(tile)}, {literal(identity, self.dtype)})")
            k.line(f"{totals} = {functions.apply(k, combine, self.dtype, totals, terms)}")
        return functions.fold(k, combine, self.dtype, totals)

    def finish(self, tile: Tile, value: str) -> None:
        tile.store(self.result, self.epilogue, self.k.let("result", value))


def extended(formula: Formula, shape: Sequence[Dim]) -> Formula:
    """The same along any axes that it lacks at the end, or has only one element on."""
    return formula.restrided(shape, lambda at, strides: (at, (*strides, *[0] * (len(shape) - len(strides)))))


@dataclass
class RowRoutine(GpuRoutine):
    """Operands after the first are positions, which leave an element out unless they are below `limits`."""

    axes: Sequence[int]
    limits: Sequence[Dim]
    fuses_along = -1

    def tilings(self, kernel: Kernel, machine: Machine) -> Sequence[Tiling]:
        x = kernel.operands[0]
        length = dims.product(x.shape[axis] for axis in self.axes)
        moving = [axis for axis in x.order() if x.shape[axis] != 1]
        if moving and moving[-1] not in self.axes:  # neighbours in memory are in different rows
            return (Tiling(512, 1) if nominal(length) <= _SHORT_COLUMN else Tiling(32, 32),)
        width = min(power_of_two(nominal(length)), _LONGEST_HELD_ROW)
        usual = Tiling(max(_TILE_ELEMENTS // width, 1), width, warps=4 if width <= _TILE_ELEMENTS else 8)
        return (usual,) if isinstance(length, int) or width >= _TILE_ELEMENTS else (usual, _LONG_ROW_TILING)

    def choose(self, kernel: Kernel, machine: Machine, measure: Measure) -> Tiling:
        is_long = math.prod(measure(kernel.operands[0].shape[axis]) for axis in self.axes) >= _TILE_ELEMENTS
        return self.filling(kernel, machine, measure, self.tilings(kernel, machine)[-1 if is_long else 0])

    def worth_timing(self, kernel: Kernel, machine: Machine, measure: Measure) -> Sequence[Tiling]:
        usual = self.choose(kernel, machine, measure)._replace(parts=1)
        return usual, usual._replace(rows=max(usual.rows // 4, 1)), usual._replace(warps=2 * usual.warps)

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        rows = Rows(k, self, kernel, tiling)
        with rows.in_blocks():
            self.write_rows(k, rows)

    def write_rows(self, k: Writer, rows: Rows) -> None:
        raise NotImplementedError


@dataclass
class Reduction(RowRoutine):
    combine: Combiner

    def filling(self, kernel: Kernel, machine: Machine, measure: Measure, tiling: Tiling) -> Tiling:
        length = math.prod(measure(kernel.operands[0].shape[axis]) for axis in self.axes)
        rounds, rows = -(-length // tiling.columns), math.prod(map(measure, kernel.results[0].shape))
        most = rounds // _LEAST_SHARE if rounds >= _FEWEST_SPLIT_ROUNDS else 1
        return shared_out(tiling, machine, -(-rows // tiling.rows), most)

    def split(self, kernel: Kernel) -> tuple[Kernel, Kernel]:
        return split_total(kernel, self.combine, kernel.operands[0].dtype.wide)

    def write_rows(self, k: Writer, rows: Rows) -> None:
        rows.finish(Tile(k, rows.side), rows.reduce(self.combine))


class JoinParts(Reduction):
    def tilings(self, kernel: Kernel, machine: Machine) -> Sequence[Tiling]:
        is_few = dims.known_le(dims.product(kernel.results[0].shape), 8)
        return (Tiling(8, 128) if is_few else Tiling(128, 8),)


def split_total(kernel: Kernel, combine: Combiner, dtype: DType) -> tuple[Kernel, Kernel]:
    """For a kernel whose result, before its epilogue, is a total of type `dtype` over its sweep."""
    rank = kernel.results[0].rank
    totals = Formula.of(Buffer(dtype, (PARTS, *kernel.results[0].shape)))
    share = replace(kernel, results=(totals.item(PART),), epilogue=None)
    parts_last = totals.transposed((*range(1, rank + 1), 0))
    return share, replace(kernel, routine=JoinParts([rank], (), combine), operands=(parts_last,))


@dataclass
class RunningTotal(RowRoutine):
    combine: Combiner

    def write_rows(self, k: Writer, rows: Rows) -> None:
        dtype, identity = rows.dtype, identity_of(self.combine, rows.dtype)
        before = k.variable("before", literal(identity, dtype, (rows.side.length,)))
        for tile in rows.sweep():
            terms = tile.filled(rows.x, identity)
            if self.combine == "add":
                scan = f"tl.cumsum({terms}, 1).to({register(dtype)})"
            else:
                scan = f"tl.associative_scan({terms}, 1, {functions.combiner(k, self.combine, dtype)})"
            totals = functions.apply(k, self.combine, dtype, f"{before}[:, None]", k.let("scan", scan))
            rows.finish(tile, totals)
            # Adding up the terms again would be a pattern that Triton 3.7 fails to compile.
            is_last = f"(tl.arange(0, {tile.shape[1]}) == {tile.shape[1] - 1})[None, :]"
            last = k.let("last", f"tl.where({is_last}, {totals}, {literal(identity, dtype)})")
            k.line(f"{before} = {functions.fold(k, self.combine, dtype, last)}")


class RowSoftmax(RowRoutine):
    def write_rows(self, k: Writer, rows: Rows) -> None:
        peak = rows.reduce("max")

        def power(tile: Tile) -> str:
            return k.let("power", f"tl.exp({tile.filled(rows.x, -math.inf)} - {peak}[:, None])")

        scale = k.let("scale", f"1.0 / {rows.reduce('add', power)}")
        for tile in rows.sweep():
            rows.finish(tile, f"{power(tile)} * {scale}[:, None]")


@dataclass
class RowNormalize(RowRoutine):
    epsilon: float
    centred: bool

    def write_rows(self, k: Writer, rows: Rows) -> None:
        count = k.let("count", f"tl.cast({k.size(rows.length, 'column_count')}, {register(rows.dtype)})")
        mean = functions.apply(k, "div", rows.dtype, rows.reduce("add"), count) if self.centred else None

        def deviation(tile: Tile) -> str:
            x = tile.value(rows.x)
            return k.let("deviation", f"{x} - {mean}[:, None]") if mean else x

        squares = rows.reduce("add", lambda tile: f"{deviation(tile)} * {deviation(tile)}")
        scale = k.let("scale", f"1.0 / tl.sqrt({squares} / {count} + {literal(self.epsilon, rows.dtype)})")
        for tile in rows.sweep():
            rows.finish(tile, f"{deviation(tile)} * {scale}[:, None]")


def _launch(
    s: Scheduler, node: Node, axes: Sequence[int], routine: Callable[[list[int]], RowRoutine]
) -> Formula:
    """The result keeps the operand's layout."""
    x = s[node.inputs[0]]
    order = x.order()
    result = s.allocate(node.output.dtype, tuple(node.output.shape[axis] for axis in order))
    s.launch(routine([at for at, axis in enumerate(order) if axis in axes]), [x.transposed(order)], result)
    return result.transposed(inverse(order))


@lowers(Reduce)
def _lower_reduce(s: Scheduler, node: Node) -> Formula:
    if node.inputs[0].shape == node.output.shape:
        return s[node.inputs[0]]
    return _launch(s, node, node.op.axes, lambda axes: Reduction(axes, (), node.op.combine))


@lowers(Cumulative)
def _lower_cumulative(s: Scheduler, node: Node) -> Formula:
    return _launch(s, node, [node.op.axis], lambda axes: RunningTotal(axes, (), node.op.combine))


@lowers(Softmax)
def _lower_softmax(s: Scheduler, node: Node) -> Formula:
    return _launch(s, node, [node.op.axis], lambda axes: RowSoftmax(axes, ()))


@lowers(Normalize)
def _lower_normalize(s: Scheduler, node: Node) -> Formula | list[Formula]:
    op = node.op
    if not op.axes:
        return s.expand(node)
    return _launch(s, node, op.axes, lambda axes: RowNormalize(axes, (), op.epsilon, op.centred))
