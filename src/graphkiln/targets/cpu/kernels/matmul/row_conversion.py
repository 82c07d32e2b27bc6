"""Puts the left operand of a product in the form that its microkernel reads, a step at a time."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import Dim, DType, dims
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Function, Pointer
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_CYCLES_PER_VECTOR, _CYCLES_PER_STEP = 4, 40  # two passes; a sum of lanes and a root


def converted_rows(s: Scheduler, left: Formula, microkernel: Microkernel, is_needed: Dim = 1) -> Formula:
    """`left` has its depth innermost. Nothing is done in a run where `is_needed` is 0."""
    if not microkernel.converts_rows:
        return left
    shape = (*left.shape[:-1], converted_length(microkernel, nominal(left.shape[-1])))
    return s.launch_once(ConvertRows(microkernel.converter, is_needed), left, microkernel.dtype, shape)


def converted_length(microkernel: Microkernel, depth: int) -> int:
    return -(-depth // microkernel.elements) * microkernel.words


def convert_row(f: Function, microkernel: Microkernel, source: Pointer, depth: int, out: Pointer) -> None:
    whole, rest = divmod(depth, microkernel.elements)
    for first, stop, count in ((0, whole, microkernel.elements), (whole, whole + bool(rest), rest)):
        for step in f.range(first, stop):
            convert = f.unit.shared(_convert_step, microkernel, count)
            f.call(convert, source + step * microkernel.elements, out + step * microkernel.words)


def _convert_step(f: Function, microkernel: Microkernel, count: int) -> None:
    source, out = (f.pointer_parameter(microkernel.dtype) for _ in range(2))
    microkernel.convert_step(source, count, out)


@dataclass
class ConvertRows(CpuRoutine):
    microkernel: Microkernel
    is_needed: Dim

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (left,), (result,), form = kernel.operands, kernel.results, self.microkernel
        *rows, depth = (*left.shape[:-1], nominal(left.shape[-1]))
        row = None if left.is_stored else k.scratch(depth, form.dtype)
        for position in k.units(rows):
            if row:
                line = Line(k, [*position, 0], len(rows), left.expression)
                for index, lanes in k.sweep(0, depth, form.lanes):
                    (row + index).store(line.value(left.expression, index, lanes), lanes)
            convert_row(k, form, row or k.address(left, position), depth, k.address(result, position))
        cycles = depth // self.microkernel.lanes * _CYCLES_PER_VECTOR + _CYCLES_PER_STEP
        return Work(dims.product(rows) * self.is_needed, cycles)


def converted_lone_row(s: Scheduler, left: Formula, rows: Dim, microkernel: Microkernel) -> Formula:
    """A flag, and the steps. The flag is 0 unless `left` is one row, whose numbers suit the microkernel."""
    words = 1 + converted_length(microkernel, nominal(left.shape[-1]))
    return s.launch_once(Digits(microkernel.converter, rows), left, DType.INT32, (words,))


@dataclass
class Digits(CpuRoutine):
    """Converts a lone row, as `row_in_digits.py` describes."""

    microkernel: Microkernel
    rows: Dim

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (left,), out, form = kernel.operands, k.start_of(kernel.results[0]), self.microkernel
        is_usable = k.variable(k.opaque(self.rows).eq(1))
        for index in k.range(is_usable.value.select(k.opaque(left.shape[-1] // form.elements), 0)):
            source = k.start_of(left) + index * form.elements
            suits = form.convert_step(source, form.elements, out + 1 + index * form.words)
            assert suits is not None
            is_usable.value &= suits
        out[0] = is_usable.value.to(DType.INT32)
        return Work(1, left.shape[-1])
