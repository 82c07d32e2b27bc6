"""The extreme of a matrix product over each segment of its rows, on the matmul's register tile.

for each tile of a segment's rows:             the last one repeats the segment's last row
    copy the rows to scratch as floats, unpacking them if they are bits
    for each panel of columns:
        sums[rows, width] = scratch @ panel     in registers
        result[segment, width] = max(result[segment, width], each row of sums)
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from graphkiln.ir import DType, Node
from graphkiln.ops.bits import bit_positions
from graphkiln.ops.reductions import identity_of
from graphkiln.ops.segments import SegmentBestProduct
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.matmul.packing import pack
from graphkiln.targets.cpu.kernels.matmul.tile import Accumulators, add_products
from graphkiln.targets.cpu.kernels.segments.bounds import mean_length, segment_bounds
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_USUAL_COLUMNS = 32  # the tokens of a ColBERT query; more take more panels
_MOST_ROWS = 12  # a taller tile would waste more at the end of each segment
_MOST_DEPTH = 8192  # past it, a tile's rows outgrow the cache, and the plain matmul's blocking is better


@dataclass
class BestProduct(CpuRoutine):
    op: SegmentBestProduct
    tile: Microkernel
    depth: int

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (left, panels, offsets), (result,) = kernel.operands, kernel.results
        tile, depth, combine = self.tile, self.depth, ELEMENTWISE[self.op.combine]
        segments, columns = result.shape
        scratch = k.scratch(tile.rows * depth, tile.dtype)
        for (segment,) in k.units([segments]):
            (begin, end), best = segment_bounds(k, offsets, segment), k.address(result, [segment])
            initial = (begin < end).select(k.number(identity_of(self.op.combine, tile.dtype), tile.dtype), 0)
            for column, lanes in k.sweep(0, k.size(columns), tile.lanes):
                (best + column).store(initial, lanes)
            for first in k.range(begin, end, tile.rows):
                for row in k.range(tile.rows):
                    self._copy_row(k, left, k.minimum(first + row, end - 1), scratch + row * depth)
                for panel in k.range(k.size(panels.shape[0])):
                    sums = Accumulators(k, tile)
                    rows = [scratch + row * depth for row in range(tile.rows)]
                    add_products([sums], [rows], [k.address(panels, [panel])], depth)
                    for vector, totals in enumerate(zip(*map(sums.row, range(tile.rows)), strict=True)):
                        column = panel * tile.width + vector * tile.lanes
                        lanes = k.first_lanes(k.size(columns) - column, tile.lanes)
                        (best + column).store(reduce(combine, totals, (best + column).load(lanes)), lanes)
        cycles = mean_length(left.shape[0], segments) * depth * panels.shape[0] * tile.vectors
        return Work(segments, 20 + cycles, 2 * left.shape[0] * depth * columns)

    def _copy_row(self, k: Writer, left: Formula, row: Int, out: Pointer) -> None:
        if not self.op.bits:
            line = Line(k, [row, 0], 1, left.expression)
            for index, lanes in k.sweep(0, self.depth, self.tile.lanes):
                (out + index).store(line.value(left.expression, index, lanes), lanes)
            return
        # A word of bits is spread over the lanes, and each lane tests its own bit.
        size, word = (4, DType.UINT32) if self.depth % 32 == 0 else (1, DType.UINT8)
        masks = [1 << (8 * byte + bit) for byte in range(size) for bit in bit_positions(self.op.bits)]
        for index in k.range(0, self.depth // 8, size):
            bits = (k.address(left, [row]) + index).load(Lanes(size)).bits_as(word).to(DType.UINT32)
            is_set = (bits & k.vector(masks, DType.UINT32)).ne(0)
            (out + 8 * index).store(is_set.select(k.number(1, self.tile.dtype), 0))


@lowers(SegmentBestProduct)
def _lower_best_product(s: Scheduler, node: Node) -> Formula | list[Formula]:
    left, right, offsets = node.inputs
    (depth, columns), machine = right.shape, s.target.machine
    if not (isinstance(depth, int) and depth <= _MOST_DEPTH):
        return s.expand(node)
    tile = Microkernel.on(machine, right.dtype, columns if isinstance(columns, int) else _USUAL_COLUMNS)
    # As in any tile, the sums take three registers in four.
    tile = replace(tile, rows=min(3 * machine.registers // (4 * tile.vectors), _MOST_ROWS))
    panels = pack(s, s[right], tile)
    rows = s.contiguous(left, -1) if node.op.bits else s[left].cast(right.dtype)
    result = s.allocate(right.dtype, node.output.shape)
    s.launch(
        BestProduct(node.op, panels.microkernel, depth), [rows, panels.formula, s.store(offsets)], result
    )
    return result
