"""Products with few rows or one column, whose right operand is not a constant.

Packing that operand would cost more than the product, so it is read where it lies:

    for each block of the depth, strip of columns, and tile of rows:
        if the right operand is contiguous along the depth, or is one column:
            for each column, for each row:  sums[block, row, column] = dot(left[row], right[:, column])
        else:
            for each step of the depth, for each row:  sums[block, row] += left[row, step] * right[step]
    result = the total of the blocks
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.ir import Dim, Node, Shape, dims
from graphkiln.ops.shape_rules import common_shape
from graphkiln.schedule.expressions import loads
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Lowering, Scheduler
from graphkiln.schedule.steps import Branch, Kernel
from graphkiln.targets.cpu.emit import Int, Lanes, Val
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.rows.reduction import reduce_line, reduced
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_ROWS, _VECTORS = 4, 2  # of a tile: eight sums hide a multiplier's latency, and fit any CPU's registers
_NARROW = 8  # with no more columns than this, packing pads them to twice their size or more
_ROWS_IF_NARROW = 32  # the most that do not repay such packing
_BLOCK = 2048  # of the depth; threads share out the blocks of a deep product
_STRIP = 256  # columns in a unit: long enough a stretch of each row for the prefetcher
_STEPS = 16  # rows of the right operand that are read side by side; a prefetcher follows no more


class ThinProduct(CpuRoutine):
    """Both operands are `[*batch, rows, columns, depth]`. The result is `[*batch, blocks, rows, columns]`."""

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (left, right), (sums,) = kernel.operands, kernel.results
        *batch, blocks, rows, columns = sums.shape
        depth = left.shape[-1]
        grid = [*batch, blocks, dims.ceil_div(columns, _STRIP), dims.ceil_div(rows, _ROWS)]
        is_along_depth = all(load.strides[-1] == 1 for load in loads(right.expression))
        takes_dots = 1 if is_along_depth else dims.less(columns, 2)
        for *position, block, strip, tile in k.units(grid):
            cuts = (tile, _ROWS, rows), (strip, _STRIP, columns), (block, _BLOCK, depth)
            spans = [(at * step, k.minimum((at + 1) * step, k.size(size))) for at, step, size in cuts]
            unit = _Unit(k, left, right, sums, position, block, *spans)
            for dots in k.either(k.holds(takes_dots)):
                unit.write_dots() if dots else unit.write_rows()
        vectors = dims.ceil_div(
            dims.minimum(columns, _STRIP) * dims.minimum(depth, _BLOCK), k.machine.lanes()
        )
        return Work(dims.product(grid), 30 + _ROWS * vectors, 2 * dims.product(left.shape))


@dataclass
class _Unit:
    k: Writer
    left: Formula
    right: Formula
    sums: Formula
    batch: list[Int]
    block: Int
    rows: tuple[Int, Int]
    columns: tuple[Int, Int]
    steps: tuple[Int, Int]

    def write_dots(self) -> None:
        k, terms = self.k, apply("mul", self.left, self.right)
        for column in k.range(*self.columns):
            for row in k.range(*self.rows):
                line = Line(k, [*self.batch, row, column, 0], terms.rank - 1, terms.expression)
                read = line.reader(terms.expression)
                total = reduce_line(k, "add", terms.dtype, *self.steps, terms.shape[-1], read)
                k.address(self.sums, [*self.batch, self.block, row, column]).store(total)

    def write_rows(self) -> None:
        """A tile that is short of rows repeats its last."""
        k, dtype, (top, bottom), (start, stop) = self.k, self.sums.dtype, self.rows, self.steps
        count = min(_ROWS, dims.bounds(self.sums.shape[-2])[1])
        rows = [k.minimum(top + row, bottom - 1) for row in range(count)]
        homes = [k.address(self.sums, [*self.batch, self.block, row]) for row in rows]
        for first in k.range(start, stop, _STEPS):
            for column, lanes in k.sweep(*self.columns, _VECTORS * k.machine.lanes(dtype)):
                totals = [k.variable(0, dtype, lanes.width) for _ in rows]
                with k.if_(k.number(first) > start):
                    for total, home in zip(totals, homes, strict=True):
                        total.value = (home + column).load(lanes)
                for step in k.range(first, k.minimum(first + _STEPS, stop)):
                    vector = self._element(self.right, 0, column, step, lanes)
                    for total, row in zip(totals, rows, strict=True):
                        total.value = vector.fma(self._element(self.left, row, 0, step, lanes), total.value)
                for total, home in zip(totals, homes, strict=True):
                    (home + column).store(total.value, lanes)

    def _element(self, x: Formula, row: Int, column: Int, step: Int, lanes: Lanes) -> Val:
        line = Line(self.k, [*self.batch, row, 0, step], x.rank - 2, x.expression)
        return line.value(x.expression, column, lanes)


def unless_thin(general: Callable[[Scheduler, Node], Formula]) -> Lowering:
    """Wraps a lowering of `MatMul`. Where sizes are open, each run chooses for itself."""

    def lower(s: Scheduler, node: Node) -> Formula:
        (a, b), dtype = node.inputs, node.output.dtype
        is_thin = _is_thin(s[b], node.output.shape) if dtype.is_float else 0
        if is_thin == 0:
            return general(s, node)
        left = s.contiguous(a, -1).cast(dtype.wide)  # outside the branch, since later nodes may use it too
        if is_thin == 1:
            return _thin_product(s, left, s[b]).cast(dtype)
        result = s.home(node.output)
        with s.block() as then:
            s.write(_thin_product(s, left, s[b]).cast(dtype), result)
        with s.block() as otherwise:
            s.write(general(s, node), result)
        s.steps.append(Branch(is_thin, then, otherwise))
        return result

    return lower


def _is_thin(right: Formula, shape: Shape) -> Dim:
    *batch, rows, columns = shape
    if not right.is_stored or right.buffer.contents is not None or 1 not in right.strides[-2:]:
        return 0
    readers = rows * dims.product(size for size, own in zip(batch, right.shape, strict=False) if own == 1)
    if 1 in (readers, columns):
        return 0  # a plain reduction, which can take an epilogue
    most = _ROWS + (_ROWS_IF_NARROW - _ROWS) * dims.less(columns, _NARROW + 1) * int(right.strides[-1] == 1)
    return dims.maximum(dims.less(readers, most + 1), dims.less(columns, 2))


def _thin_product(s: Scheduler, left: Formula, right: Formula) -> Formula:
    right = right.transposed([*range(right.rank - 2), right.rank - 1, right.rank - 2]).cast(left.dtype)
    left, right = (x.viewed((*x.shape[:at], 1, *x.shape[at:])) for x, at in ((left, -1), (right, -2)))
    *batch, rows, columns, depth = shape = common_shape(left.shape, right.shape)
    sums = s.allocate(left.dtype, (*batch, dims.ceil_div(depth, _BLOCK), rows, columns))
    s.launch(ThinProduct(), [left.broadcast(shape), right.broadcast(shape)], sums)
    return reduced(s, "add", sums, [len(batch)]).viewed((*batch, rows, columns))
