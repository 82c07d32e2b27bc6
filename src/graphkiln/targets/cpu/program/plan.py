"""Writes `plan`: all that follows from the inputs' shapes alone is settled before any kernel runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphkiln.ir import Dim, Require, Symbol, dims
from graphkiln.runtime.abi import MAX_DETAILS, Block, Context, Status
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.growth import IN_PLACE, ROOM
from graphkiln.schedule.steps import Schedule
from graphkiln.targets.cpu.emit import Function, Pointer, Unit
from graphkiln.targets.cpu.kernels.writer import THREADS
from graphkiln.targets.cpu.native.memory import fail
from graphkiln.targets.cpu.program.frame import (
    ALIGNMENT,
    ARENA,
    BORROWED,
    FIRST_SLOT,
    SCRATCH,
    WEIGHTS,
    Frame,
)
from graphkiln.targets.cpu.program.sizes import SizeEvaluator

_LINES_PER_FUNCTION = 1500  # LLVM's time grows faster than a function's length


def size_slots(schedule: Schedule, buffers: Sequence[Buffer]) -> Iterator[tuple[int, Dim]]:
    """The place in the `sizes` array of each dimension of some inputs or outputs."""
    chosen = set(buffers)
    dimensions = ((buffer, dim) for buffer in schedule.inputs + schedule.outputs for dim in buffer.shape)
    return ((index, dim) for index, (buffer, dim) in enumerate(dimensions) if buffer in chosen)


def write_check(f: Function, context: Pointer, size: SizeEvaluator, check: Require, status: int) -> None:
    a, b = size(check.a), size(check.b)
    details = [size(dim) for dim in check.shown[:MAX_DETAILS]]
    size.stop_if_invalid()
    with f.if_(a.ne(b) if check.relation == "==" else a > b, rare=True):
        fail(f, context, status, *details)


class _Part:
    """One function of the plan. Parts pass values on through the frame."""

    def __init__(self, unit: Unit, layout: Frame) -> None:
        self.f = f = Function(unit)
        self.context, self.sizes = f.pointer_parameter(), f.pointer_parameter()
        self.frame = self.context + Context.FRAME
        self.size = SizeEvaluator(f, self.context, lambda symbol: self.frame[layout.word(symbol)])


class Plan:
    def __init__(self, unit: Unit, schedule: Schedule, layout: Frame, symbols: Sequence[Symbol]) -> None:
        self._unit, self._schedule, self._layout = unit, schedule, layout
        self._main = self._current = main = _Part(unit, layout)
        self._provided: set[Dim] = {THREADS, IN_PLACE, ROOM}
        main.context[Context.STATUS] = 0
        main.frame[WEIGHTS] = main.context[Context.WEIGHTS]
        main.frame[BORROWED] = main.context[Context.BORROWED]
        main.frame[layout.word(THREADS)] = main.context[Context.THREADS]
        if schedule.growths:
            main.frame[layout.word(IN_PLACE)] = main.context[Context.IN_PLACE]
            main.frame[layout.word(ROOM)] = main.context[Context.ROOM]
        for index, dim in size_slots(schedule, schedule.inputs):
            part = self._part()
            given = part.sizes[index]
            if isinstance(dim, Symbol) and dim in symbols and dim not in self._provided:
                part.frame[layout.word(dim)] = given
                self._provided.add(dim)
                differs = (given < dim.low) | (given > dim.high)
            elif isinstance(dim, int) or dim in symbols:
                differs = given.ne(part.size(dim))
            else:
                continue  # the earlier part of a split graph made it, and so it is right
            with part.f.if_(differs, rare=True):
                part.f.return_(Status.MISMATCH)

    def provide(self, dim: Dim) -> None:
        """Put the value of a dimension in its word of the frame."""
        if dim not in self._provided:
            self._provided.add(dim)
            part = self._part()
            part.frame[self._layout.word(dim)] = part.size(dim)

    def check(self, condition: Require, status: int) -> None:
        part = self._part()
        write_check(part.f, part.context, part.size, condition, status)

    def finish(self, scratch_bytes: int) -> Function:
        for word, slot in self._layout.planned:
            self._part().frame[word] = 0
            for shape, itemsize in dict.fromkeys((buffer.shape, buffer.dtype.itemsize) for buffer in slot):
                part = self._part()
                part.frame[word] = part.frame[word].at_least(part.size.byte_count(shape, itemsize))
        early = [buffer for buffer in self._schedule.outputs if not any(map(dims.is_late, buffer.shape))]
        for index, dim in size_slots(self._schedule, early):
            part = self._part()
            part.sizes[index] = part.size(dim)
        self._close()
        self._lay_out_arena(scratch_bytes)
        return self._main.f

    def _lay_out_arena(self, scratch_bytes: int) -> None:
        """Each thread's scratch, and then the slots, whose words go from holding sizes to addresses."""
        f, size, context, frame = self._main.f, self._main.size, self._main.context, self._main.frame
        slots, count = frame + FIRST_SLOT, len(self._layout.planned)
        total = f.variable(context[Context.THREADS] * scratch_bytes)
        for slot in f.range(count):
            padded = size.checked("add", slots[slot], f.number(ALIGNMENT - 1)) & -ALIGNMENT
            slots[slot], total.value = total.value, size.checked("add", total.value, padded)
            size.stop_if_invalid()
        with f.if_(total.value > frame[ARENA + Block.CAPACITY], rare=True):
            f.call(context.pointer(Context.RESERVE), context, frame + ARENA, total.value, 0)
        arena = frame[ARENA + Block.ADDRESS]
        context[Context.SCRATCH], context[Context.SCRATCH_BYTES], frame[SCRATCH] = arena, scratch_bytes, arena
        for slot in f.range(count):
            slots[slot] += arena
        f.return_(context[Context.STATUS])

    def _part(self) -> _Part:
        """The function to write into next."""
        if self._current.f.length > _LINES_PER_FUNCTION:
            self._close()
            self._current = _Part(self._unit, self._layout)
        return self._current

    def _close(self) -> None:
        part, main = self._current, self._main
        part.size.stop_if_invalid()
        if part is not main:
            status = main.f.call(self._unit.define(part.f, "sizes"), main.context, main.sizes)
            with main.f.if_(status.ne(0), rare=True):
                main.f.return_(status)
