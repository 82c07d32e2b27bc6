"""The Fourier transform of rows whose length is a power of 2, in Stockham's order.

    for each row, and span = 1, 2, 4, ... n / 2:
        for j in range(n / 2):
            start = j - j % span
            a, b = old[j], old[j + n / 2]
            new[start + j], new[start + j + span] = a + b, (a - b) * roots[start]

Each stage reads whole vectors. While a span is shorter than a vector, shuffles put the results in order.
"""

from __future__ import annotations

from typing import NamedTuple

from graphkiln.ir import DType, Node, Value
from graphkiln.ops.fourier import Radix2Transform
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import dense_strides
from graphkiln.targets.cpu.emit import Function, Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_CYCLES_PER_ELEMENT = 8  # of all stages, at a typical length


class Butterflies(CpuRoutine):
    """Stages take turns to write the result and a spare tensor like it."""

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (z, roots), (result, spare) = kernel.operands, kernel.results
        rows, _, length = z.shape
        for position in k.units([rows]):
            tensors = (k.address(x, position) for x in (z, result, spare))
            k.call(k.unit.shared(_transform, z.dtype), *tensors, k.start_of(roots), k.size(length))
        return Work(rows, length * _CYCLES_PER_ELEMENT).unless_empty(length)


class _Stage(NamedTuple):
    old: Pointer
    new: Pointer
    roots: Pointer
    half: Val

    def butterflies(self, j: Int, lanes: Lanes, root: list[Val]) -> list[tuple[Val, Val]]:
        """The sums and the turned differences: their real parts, then their imaginary ones."""
        a, b = (
            [(self.old + (2 * part + side) * self.half + j).load(lanes) for part in (0, 1)] for side in (0, 1)
        )
        real, imaginary = a[0] - b[0], a[1] - b[1]
        turned = real.fma(root[0], -(imaginary * root[1])), real.fma(root[1], imaginary * root[0])
        return [(a[part] + b[part], turned[part]) for part in (0, 1)]

    def write_short(self, span: int, width: int) -> None:
        order = [n // (2 * span) * span + n % span + n // span % 2 * width for n in range(2 * width)]
        for j, lanes in self.old.f.sweep(0, self.half, width):
            starts = [n - n % span for n in range(width)]
            root = [(self.roots + part * self.half + j).load(lanes).shuffle(starts) for part in (0, 1)]
            both = Lanes(
                2 * width,
                None if lanes.mask is None else lanes.mask.shuffle(n // 2 for n in range(2 * width)),
            )
            for part, (total, turned) in enumerate(self.butterflies(j, lanes, root)):
                (self.new + 2 * (part * self.half + j)).store(total.shuffle(order, turned), both)

    def write_long(self, span: Val, width: int) -> None:
        for j in self.old.f.range(0, self.half, width):
            start = -span & j
            root = [self.roots[part * self.half + start] for part in (0, 1)]
            for part, (total, turned) in enumerate(self.butterflies(j, Lanes(width), root)):
                home = self.new + (2 * part * self.half + start + j)
                home.store(total)
                (home + span).store(turned)


def _transform(f: Function, dtype: DType) -> None:
    z, result, spare, roots = (f.pointer_parameter(dtype) for _ in range(4))
    length, width = f.integer_parameter(), f.machine.lanes(dtype)
    with f.if_(length.eq(1)):
        result[0], result[1] = z[0], z[1]
    stages = f.call("llvm.cttz.i64", length, "i1 false")
    old = f.variable(z.address)
    for level in f.range(stages):
        new = ((stages - level) & 1).eq(1).select(result.address, spare.address)  # the last writes the result
        stage = _Stage(f.pointer(old.value, dtype), f.pointer(new, dtype), roots, length >> 1)
        for case in f.switch(level, range(width.bit_length())):
            if 1 << case < width:
                stage.write_short(1 << case, width)
            else:
                stage.write_long(f.number(1) << level, width)
        old.value = new


@lowers(Radix2Transform)
def _lower_transform(s: Scheduler, node: Node) -> Formula:
    result, spare = (s.allocate(node.output.dtype, node.output.shape) for _ in range(2))
    s.launch(Butterflies(), [_dense(s, value) for value in node.inputs], result, spare)
    return result


def _dense(s: Scheduler, value: Value) -> Formula:
    x = s.store(value, range(value.rank))
    return x if x.strides == dense_strides(x.shape) else s.copy(x)
