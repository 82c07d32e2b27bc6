"""Puts a lone row in the form that its microkernel reads, a step at a time."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import Dim, DType
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer


def converted_row(s: Scheduler, left: Formula, rows: Dim, microkernel: Microkernel) -> Formula:
    """A flag, and the steps. The flag is 0 unless `left` is one row, whose numbers suit the microkernel."""
    result = s.allocate(DType.INT32, (1 + left.shape[-1] // microkernel.elements * microkernel.words,))
    s.launch(Digits(microkernel, rows), [left], result)
    return result


@dataclass
class Digits(CpuRoutine):
    microkernel: Microkernel
    rows: Dim

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (left,), out, form = kernel.operands, k.start_of(kernel.results[0]), self.microkernel
        is_usable = k.variable(k.opaque(self.rows).eq(1))
        for index in k.range(is_usable.value.select(k.opaque(left.shape[-1] // form.elements), 0)):
            source = k.start_of(left) + index * form.elements
            is_usable.value &= form.convert_step(source, out + 1 + index * form.words)
        out[0] = is_usable.value.to(DType.INT32)
        return Work(1, left.shape[-1])
