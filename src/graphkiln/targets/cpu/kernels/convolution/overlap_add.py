"""Adds the taps of windows into an image, a plane at a time, so that the plane stays in cache.

for each plane:
    image = 0
    for each tap, and each row of windows whose tap is inside the image:
        image[that row, from the tap on, in strides] += taps[tap, row]
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from graphkiln.ir import DType, Node, dims
from graphkiln.ops import Window
from graphkiln.ops.overlap_add import OverlapAdd
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.cpu.emit import Int, Val
from graphkiln.targets.cpu.emit.conversions import decode, encode
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.kernels.convolution.sliding import coordinate
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer


@dataclass
class Overlapping(CpuRoutine):
    window: Window

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (taps,), (image,), window = kernel.operands, kernel.results, self.window
        planes, *space = image.shape
        area = dims.product(space)
        for (plane,) in k.units([planes]):
            k.call("memset", k.address(image, [plane]).address, "i32 0", k.size(area * image.dtype.itemsize))
            for tap in k.positions(window.kernel):
                for rows in k.positions(window.output[:-1]):
                    place = [coordinate(k, window, axis, row, tap[axis]) for axis, row in enumerate(rows)]
                    tests = (at.is_index_below(k.size(size)) for at, size in zip(place, space, strict=False))
                    with k.if_(reduce(Val.__and__, tests, k.number(True, DType.BOOL))):
                        line = Line(k, [plane, *tap, *rows, 0], taps.rank - 1, taps.expression)
                        self._add_row(k, taps, line, image, [plane, *place], tap[-1])
        return Work(planes, area + dims.product(taps.shape[1:])).unless_empty(area)

    def _add_row(
        self, k: Writer, taps: Formula, line: Line, image: Formula, row: list[Int], tap: Int
    ) -> None:
        stride, corner = self.window.strides[-1], coordinate(k, self.window, -1, 0, tap)
        first, stop = (
            ((edge - corner).at_least(0) + (stride - 1)) // stride for edge in (0, k.size(image.shape[-1]))
        )
        stop = stop.at_most(k.size(self.window.output[-1]))
        start = k.address(image, row) + corner
        width = k.machine.lanes(image.dtype) if stride == 1 else 1  # scalars are quicker than a scatter
        for column, lanes in k.sweep(first.at_most(stop), stop, width):
            home = start + column * stride
            old, term = decode(home.load(lanes), image.dtype), line.value(taps.expression, column, lanes)
            home.store(encode(ELEMENTWISE["add"](old, term), image.dtype), lanes)


@lowers(OverlapAdd)
def _lower_overlap_add(s: Scheduler, node: Node) -> Formula:
    image = s.allocate(node.output.dtype, node.output.shape)
    s.launch(Overlapping(node.op.window), [s[node.inputs[0]]], image)
    return image
