"""Non-maximum suppression.

for each image and class:
    put the boxes that score enough in a heap
    until enough are kept:  take the best, and keep it unless it overlaps a kept one too much
"""

from __future__ import annotations

from graphkiln.ir import DType, Node, dims
from graphkiln.ops.detection import NonMaxSuppression
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.cpu.emit import Int, Pointer, Val
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.maps.indexing import counted
from graphkiln.targets.cpu.kernels.rows.heap import Heap, sort_key
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer


class Suppression(CpuRoutine):
    """A unit is one class of one image. A candidate is compared with a vector of kept boxes at a time."""

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (boxes, scores, *scalars), (chosen, counts, pairs, corners) = kernel.operands, kernel.results
        limit, overlap, floor = (k.start_of(scalar)[0] for scalar in scalars)
        for image, category in k.units(counts.shape):
            heap, waiting, kept = Heap(k, k.address(pairs, [image, category])), k.variable(0), k.variable(0)
            for index in k.range(k.size(scores.shape[2])):
                score = k.address(scores, [image, category, index])[0]
                with k.if_(~(score.is_nan() | (score <= floor))):
                    heap[waiting.value] = sort_key(score), -index
                    waiting.value += 1
            heap.arrange(waiting.value)
            columns = [k.address(corners, [image, category, side]) for side in range(4)]
            with k.while_(lambda: (waiting.value > 0) & (kept.value < limit)):
                best = -heap.pop(waiting.value)
                waiting.value -= 1
                box = [k.address(boxes, [image, best, side])[0] for side in range(4)]
                with k.if_(~_is_suppressed(k, box, columns, kept.value, overlap)):
                    for column, coordinate in zip(columns, box, strict=True):
                        column[kept.value] = coordinate
                    k.address(chosen, [image, category])[kept.value] = best
                    kept.value += 1
            k.address(counts, [image, category])[0] = kept.value
        return Work(dims.product(counts.shape), 30 * scores.shape[2])


def _is_suppressed(k: Writer, box: list[Val], columns: list[Pointer], kept: Int, overlap: Val) -> Val:
    def area(corners: list[Val]) -> Val:
        return (corners[2] - corners[0]) * (corners[3] - corners[1])

    width, start, found = k.machine.lanes(), k.variable(0), k.variable(False, DType.BOOL)
    with k.while_(lambda: (start.value < kept) & ~found.value):
        lanes = k.first_lanes(kept - start.value, width)
        others = [(column + start.value).load(lanes) for column in columns]
        starts = map(ELEMENTWISE["max"], others[:2], box[:2])
        ends = map(ELEMENTWISE["min"], others[2:], box[2:])
        height, breadth = ((end - begin).at_least(0) for begin, end in zip(starts, ends, strict=True))
        shared = height * breadth
        assert lanes.mask is not None
        found.value = ((shared / (area(others) + area(box) - shared) > overlap) & lanes.mask).any()
        start.value += width
    return found.value


class Listing(CpuRoutine):
    """Joins each class's kept boxes into rows of (image, class, box)."""

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (chosen, counts), (rows, total) = kernel.operands, kernel.results
        written = k.variable(0)
        for position in k.positions(counts.shape):
            for index in k.range(k.address(counts, position)[0]):
                for field, value in enumerate([*position, k.address(chosen, position)[index]]):
                    k.start_of(rows)[3 * written.value + field] = value
                written.value += 1
        k.start_of(total)[0] = written.value
        return Work(1, 1)


@lowers(NonMaxSuppression)
def _lower_suppression(s: Scheduler, node: Node) -> Formula:
    operands = [s.store(value) for value in node.inputs]
    batch, classes, boxes = shape = operands[1].shape
    chosen, counts = s.allocate(DType.INT64, shape), s.allocate(DType.INT64, (batch, classes))
    workspace = s.allocate(DType.INT64, (*shape, 2)), s.allocate(DType.FLOAT32, (batch, classes, 4, boxes))
    s.launch(Suppression(), operands, chosen, counts, *workspace)
    rows, total = s.allocate(DType.INT64, (dims.product(shape), 3)), s.allocate(DType.INT64, (1,))
    s.launch(Listing(), [chosen, counts], rows, total)
    return counted(s, rows, total, node.op.count)
