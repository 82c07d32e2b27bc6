"""Writes `plan`: all that follows from the inputs' shapes alone is settled before any kernel runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphkiln.ir import Dim, Require, Symbol, dims
from graphkiln.runtime.abi import MAX_DETAILS, Block, Context, Status
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.steps import Schedule
from graphkiln.targets.cpu.code import Function, Pointer, Unit
from graphkiln.targets.cpu.frame import ALIGNMENT, ARENA, SCRATCH, THREADS, WEIGHTS, Frame
from graphkiln.targets.cpu.native.memory import fail
from graphkiln.targets.cpu.sizes import SizeEvaluator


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


class Plan:
    def __init__(self, unit: Unit, schedule: Schedule, layout: Frame, symbols: Sequence[Symbol]) -> None:
        self._f = f = Function(unit)
        self._schedule, self._layout = schedule, layout
        self._context, self._sizes = f.pointer_parameter(), f.pointer_parameter()
        self._frame = self._context + Context.FRAME
        self._size = SizeEvaluator(f, self._context, lambda symbol: self._frame[layout.word(symbol)])
        self._provided: set[Dim] = {THREADS}
        self._context[Context.STATUS] = 0
        self._frame[WEIGHTS] = self._context[Context.WEIGHTS]
        self._frame[layout.word(THREADS)] = self._context[Context.THREADS]
        for index, dim in size_slots(schedule, schedule.inputs):
            given = self._sizes[index]
            if isinstance(dim, Symbol) and dim in symbols and dim not in self._provided:
                self._frame[layout.word(dim)] = given
                self._provided.add(dim)
                differs = (given < dim.low) | (given > dim.high)
            elif isinstance(dim, int) or dim in symbols:
                differs = given.ne(self._size(dim))
            else:
                continue  # the earlier part of a split graph made it, and so it is right
            with f.if_(differs, rare=True):
                f.return_(Status.MISMATCH)

    def provide(self, dim: Dim) -> None:
        """Put the value of a dimension in its word of the frame."""
        if dim not in self._provided:
            self._provided.add(dim)
            self._frame[self._layout.word(dim)] = self._size(dim)

    def check(self, condition: Require, status: int) -> None:
        write_check(self._f, self._context, self._size, condition, status)

    def finish(self, scratch_bytes: int) -> Function:
        """Lay out the arena: each thread's scratch, and then the slots."""
        f, size, context, frame = self._f, self._size, self._context, self._frame
        total, starts = size(THREADS * scratch_bytes), []
        for _, slot in self._layout.planned:
            largest = f.number(0)
            for shape, itemsize in dict.fromkeys((buffer.shape, buffer.dtype.itemsize) for buffer in slot):
                largest = largest.at_least(size.byte_count(shape, itemsize))
            starts.append(total)
            total = size.checked(
                "add", total, size.checked("add", largest, f.number(ALIGNMENT - 1)) & -ALIGNMENT
            )
        early = [buffer for buffer in self._schedule.outputs if not any(map(dims.is_late, buffer.shape))]
        for index, dim in size_slots(self._schedule, early):
            self._sizes[index] = size(dim)
        size.stop_if_invalid()
        with f.if_(total > frame[ARENA + Block.CAPACITY], rare=True):
            f.call(context.pointer(Context.RESERVE), context, frame + ARENA, total, 0)
        arena = frame[ARENA + Block.ADDRESS]
        context[Context.SCRATCH], context[Context.SCRATCH_BYTES], frame[SCRATCH] = arena, scratch_bytes, arena
        for (word, _), start in zip(self._layout.planned, starts, strict=True):
            frame[word] = arena + start
        f.return_(context[Context.STATUS])
        return f
