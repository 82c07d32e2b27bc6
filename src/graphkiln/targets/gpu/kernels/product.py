"""The tiled product behind both matmul and convolution.

each program takes one tile of the result; for each block of depth:
    sums += left[rows, block] @ right[block, columns]
result[rows, columns] = epilogue(sums)

Where tiles are too few for the GPU, several programs share the blocks of each, and their sums are then added.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir import Dim, DType, Node, Value, dims
from graphkiln.ir.float_formats import FLOAT8S
from graphkiln.ops import MatMul
from graphkiln.schedule.expressions import loads
from graphkiln.schedule.formulas import Formula, coalesced
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.targets.gpu.conversions import literal, register
from graphkiln.targets.gpu.kernels.rows import extended, split_total
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.policy import GpuRoutine, Measure, Tiling, lowers, power_of_two, shared_out
from graphkiln.targets.gpu.tile import Side, Tile
from graphkiln.targets.gpu.writer import Writer

# Largest first. Those for few rows, and for types that `tl.dot` lacks, multiply element by element.
_HALF_TILINGS = (Tiling(128, 128, 32, 8), Tiling(64, 64, 64), Tiling(64, 32, 64), Tiling(16, 32, 128))
_FLOAT32_TILINGS = (Tiling(128, 128, 16, 8), Tiling(64, 64, 16), Tiling(64, 32, 16), Tiling(16, 32, 32))
_PLAIN_TILINGS = (Tiling(4, 128, 16, 8), Tiling(1, 128, 32), Tiling(1, 16, 128))
FEW_ROWS = _PLAIN_TILINGS[0].rows

_LEAST_DOT_DEPTH = 32  # that a tile is cut down to
_LEAST_SHARE = 128  # of depth, for each part
# A second launch pays only for a sum that is this deep, or that reads this many weights.
_LEAST_SPLIT_DEPTH, _LEAST_SPLIT_WEIGHTS = 1024, 1 << 19


class Extent(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int

    @staticmethod
    def of(kernel: Kernel, measure: Measure) -> Extent:
        shape = kernel.operands[0].shape
        return Extent(*(math.prod(measure(shape[axis]) for axis in axes) for axes in _roles(kernel)))

    def programs(self, tiling: Tiling) -> int:
        return self.batch * -(-self.rows // tiling.rows) * -(-self.columns // tiling.columns) * tiling.parts

    def fills(self, tiling: Tiling, smallest: Tiling) -> bool:
        """Whether each side of the tile is more than half full, or cannot be shorter."""
        sides = zip((self.rows, self.columns), tiling, smallest, strict=False)
        return all(2 * size > length or length <= least for size, length, least in sides)


@dataclass
class Product(GpuRoutine):
    """Sums `left * right` over the axes that they have beyond the result's.

    `left` does not vary along the result's last axis. Further operands are positions, at which `left` is 0
    unless they are below `limits`.
    """

    dtype: DType  # of the sum
    limits: Sequence[Dim] = ()
    fuses_along = -1

    def tilings(self, kernel: Kernel, machine: Machine) -> Sequence[Tiling]:
        return (*self._dot_tilings(kernel, machine), *_PLAIN_TILINGS)

    def choose(self, kernel: Kernel, machine: Machine, measure: Measure) -> Tiling:
        """The largest tile that is full enough and leaves no processor idle, whole if it can be."""
        extent = Extent.of(kernel, measure)
        table = (extent.rows > FEW_ROWS and self._dot_tilings(kernel, machine)) or _PLAIN_TILINGS
        full = [tiling for tiling in table if extent.fills(tiling, table[-1])]
        split = [self.filling(kernel, machine, measure, tiling) for tiling in full]
        return next((x for x in (*full[:-1], *split) if extent.programs(x) >= machine.processors), split[-1])

    def filling(self, kernel: Kernel, machine: Machine, measure: Measure, tiling: Tiling) -> Tiling:
        extent = Extent.of(kernel, measure)
        if extent.depth < _LEAST_SPLIT_DEPTH and extent.depth * extent.columns < _LEAST_SPLIT_WEIGHTS:
            return tiling
        # A part should read several times the bytes that it stores.
        share = max(8 * tiling.rows * tiling.columns // (tiling.rows + tiling.columns), _LEAST_SHARE)
        return shared_out(tiling, machine, extent.programs(tiling), -(-extent.depth // share))

    def worth_timing(self, kernel: Kernel, machine: Machine, measure: Measure) -> Sequence[Tiling]:
        extent, dots = Extent.of(kernel, measure), self._dot_tilings(kernel, machine)
        table = [*dots, *(_PLAIN_TILINGS if extent.rows <= FEW_ROWS or not dots else ())]
        if dots:
            large = dots[0]
            table += [large._replace(depth=2 * large.depth), large._replace(columns=64, warps=4)]
            table += [large._replace(columns=256)] * bool(self._narrow_type(kernel, machine))
        return [tiling for tiling in table if extent.fills(tiling, Tiling(16, 32))]

    def operations(self, kernel: Kernel) -> Dim:
        return 2 * dims.product(kernel.operands[0].shape)

    def lighter(self, tiling: Tiling) -> Iterator[Tiling]:
        yield (tiling := tiling._replace(depth=min(tiling.depth, max(tiling.depth // 2, _LEAST_DOT_DEPTH))))
        yield (tiling := tiling._replace(warps=8))
        while tiling.depth > _LEAST_DOT_DEPTH:
            yield (tiling := tiling._replace(depth=tiling.depth // 2))
        if tiling.rows >= 64:
            yield tiling._replace(rows=tiling.rows // 2)

    def split(self, kernel: Kernel) -> tuple[Kernel, Kernel]:
        return split_total(kernel, "add", self.dtype)

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        results = [extended(formula, kernel.operands[0].shape) for formula in with_epilogue(kernel)]
        (left, right, *positions, result, epilogue), ranks = coalesced(
            [*kernel.operands, *results], _roles(kernel)
        )
        row_axis, column_axis, depth_axis = ranks[0], sum(ranks[:2]), sum(ranks[:3])
        shape, wide = left.shape, self.dtype
        heights, depths = shape[row_axis:column_axis], shape[depth_axis:]
        blocks = (
            dims.ceil_div(dims.product(heights), tiling.rows),
            dims.ceil_div(shape[column_axis], tiling.columns),
        )
        is_plain = tiling.rows <= FEW_ROWS
        narrow = None if is_plain else self._narrow_type(kernel, k.machine)
        k.contracts = True

        def operand(tile: Tile, x: Formula) -> str:
            if narrow:
                return tile.filled_as_stored(x.cast(narrow))
            return tile.filled(x if x.dtype.wide is wide else x.cast(wide), 0)

        with k.programs(dims.product(shape[:row_axis]), *blocks) as (item, row_block, column_block):
            batch = k.unravel("batch", item, shape[:row_axis])
            rows = Side.block(k, "row", row_axis, heights, row_block, tiling.rows)
            columns = Side.block(k, "column", column_axis, [shape[column_axis]], column_block, tiling.columns)
            held = (tiling.rows, tiling.depth, tiling.columns) if is_plain else (tiling.rows, tiling.columns)
            total = k.variable("total", literal(0, wide, held))
            with k.sweep(dims.product(depths), tiling.depth) as block:
                depth = Side.stretch(k, "depth", depth_axis, depths, block, tiling.depth)
                a = operand(Tile(k, rows, depth, leading=batch).within(positions, self.limits), left)
                b = operand(Tile(k, depth, columns, leading=batch), right)
                if is_plain:
                    k.line(f"{total} += {a}[:, :, None] * {b}[None, :, :]")
                elif wide is DType.INT32:
                    k.line(f"{total} = tl.dot({a}, {b}, {total}, out_dtype=tl.int32)")
                elif narrow in FLOAT8S:  # sm_90 adds in too few bits for a long sum
                    k.line(f"{total} = tl.dot({a}, {b}, {total}, max_num_imprecise_acc={tiling.depth})")
                else:
                    k.line(f"{total} = {dot(k, a, b, total)}")
            if is_plain:
                total = k.let("total", f"tl.sum({total}, 1).to({register(wide)})")
            Tile(k, rows, columns, leading=batch).store(result, epilogue, total)

    def _narrow_type(self, kernel: Kernel, machine: Machine) -> DType | None:
        """The type, if any, in which the matrix units take both operands exactly."""
        left, right = (x.dtype for x in kernel.operands[:2])
        if self.dtype is DType.INT32:
            return left if left is right is DType.INT8 else None
        if left is right and left in machine.float8_types:
            return left
        is_exact = right is left or right.bits <= 8
        return left if self.dtype is DType.FLOAT32 and left in machine.half_types and is_exact else None

    def _dot_tilings(self, kernel: Kernel, machine: Machine) -> Sequence[Tiling]:
        if narrow := self._narrow_type(kernel, machine):
            table = [x._replace(depth=x.depth * 16 // narrow.bits) for x in _HALF_TILINGS]
        else:
            table = [*_FLOAT32_TILINGS] if self.dtype is DType.FLOAT32 else []
        innermost = kernel.operands[0].shape[-1]
        if not isinstance(innermost, int):
            return table
        # A round stays within one tap of a window, and does not go far past the end of a short sum.
        is_tapped = kernel.operands[0].rank > kernel.results[0].rank + 1
        most = max(innermost & -innermost if is_tapped else power_of_two(innermost), _LEAST_DOT_DEPTH)
        return [tiling._replace(depth=min(tiling.depth, most)) for tiling in table]


def dot(k: Writer, a: str, b: str, total: str | None = None) -> str:
    """Left to itself, Triton rounds float32 operands to tf32."""
    return f'tl.dot({a}, {b}, {total}, input_precision="{"tf32" if k.machine.tf32 else "ieee"}")'


def are_bytes(left: DType, right: DType) -> bool:
    """Whether the matrix units may take both as bytes, which they read fast only along the sum."""
    return left is right and (left is DType.INT8 or left in FLOAT8S)


def _roles(kernel: Kernel) -> list[list[int]]:
    """The axes of the batch, the rows, the columns and the sum. Rows are all that share one right operand."""
    right, last = kernel.operands[1], kernel.results[0].rank - 1
    reads = loads(right.expression)
    rows = [axis for axis in range(last) if all(load.strides[axis] == 0 for load in reads)]
    return [[axis for axis in range(last) if axis not in rows], rows, [last], [*range(last + 1, right.rank)]]


def _operand(s: Scheduler, value: Value) -> Formula:
    """A weight that is widened or dequantised stays narrow in memory."""
    reads = loads(s[value].expression)
    is_weight = all(load.buffer and load.buffer.contents is not None and not load.lookups for load in reads)
    return s[value] if is_weight else s.store(value)


@lowers(MatMul)
def _lower_matmul(s: Scheduler, node: Node) -> Formula:
    (a, b), output = (_operand(s, value) for value in node.inputs), node.output
    *batch, depth, columns = b.shape
    if depth == 0:
        return Formula.filled(output.shape, 0, output.dtype)
    if are_bytes(a.dtype, b.dtype) and b.array() is not None:
        b = s.copy(b, (*range(len(batch)), b.rank - 1, b.rank - 2))
    left = a.viewed((*a.shape[:-1], 1, depth))
    right = b.transposed((*range(len(batch)), b.rank - 1, b.rank - 2)).viewed((*batch, 1, columns, depth))
    result = s.allocate(output.dtype, output.shape)
    s.launch(Product(output.dtype.wide), [x.broadcast((*output.shape, depth)) for x in (left, right)], result)
    return result
