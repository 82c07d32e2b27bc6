"""Writes a program: its kernels, and the code that runs a schedule's steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphkiln.ir import Dim, DType, Symbol, dims
from graphkiln.ir.graph import where
from graphkiln.runtime.abi import Block, Context, Status
from graphkiln.runtime.artifact import Artifact, KernelInfo, Message
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.growth import IN_PLACE
from graphkiln.schedule.liveness import plan_storage
from graphkiln.schedule.steps import (
    Assign,
    Branch,
    Check,
    Kernel,
    Read,
    Repeat,
    Schedule,
    Spread,
    Step,
    Swap,
    flattened,
    traffic,
)
from graphkiln.targets.cpu.emit import Function, Pointer, Unit, Val
from graphkiln.targets.cpu.emit.conversions import decode, memory_type
from graphkiln.targets.cpu.kernels.maps.elementwise import write_map
from graphkiln.targets.cpu.kernels.matmul.tile import multiply_at_peak
from graphkiln.targets.cpu.kernels.writer import Argument, CpuRoutine, Work, Writer
from graphkiln.targets.cpu.native.memory import fail
from graphkiln.targets.cpu.program.frame import SCRATCH, ZERO, Frame, aligned
from graphkiln.targets.cpu.program.launch import launch
from graphkiln.targets.cpu.program.plan import Plan, size_slots, write_check
from graphkiln.targets.cpu.program.sizes import SizeEvaluator

_STEPS_PER_FUNCTION = 128  # LLVM's time grows faster than a function's length
_TICKS_PER_POLL = {"x86_64": 1 << 27, "aarch64": 1 << 23}  # tens of milliseconds, by each one's clock


class _Written(NamedTuple):
    name: str
    arguments: list[Argument]
    work: Work


class ProgramWriter:
    def __init__(
        self, schedule: Schedule, symbols: Sequence[Symbol], unit: Unit, lender: Artifact | None = None
    ) -> None:
        self.schedule, self.unit = schedule, unit
        self.storage = plan_storage(schedule)
        self.sources = {growth.result: growth.source for growth in schedule.growths}
        self.layout = Frame(self.storage, self.sources, lender)
        self.plan = Plan(self.unit, schedule, self.layout, symbols)
        self.messages: dict[Message, int] = {}
        self.kernels: list[KernelInfo] = []
        self.tables: list[int] = []
        self.kernel_scratch = self.private_scratch = 0
        self.has_late_guard = False  # among the steps written so far: one that is tested only as they run
        self.written = {
            step: self._write(step) for step in flattened(schedule.steps) if isinstance(step, Kernel)
        }

        self.unit.define(self._write_run(), "run", exported=True)
        scratch = self.kernel_scratch + self.private_scratch + aligned(8 * self.layout.length)
        self.unit.define(self.plan.finish(scratch), "plan", exported=True)
        self.unit.define(self._write_release(), "release", exported=True)
        peak = Function(self.unit)
        multiply_at_peak(peak)
        self.unit.define(peak, "multiply_at_peak", exported=True)
        self.unit.table("tables", [self.layout.length, *self.tables])  # a spread copies that many words

    def number_message(self, message: Message) -> int:
        return self.messages.setdefault(message, Status.FIRST_MESSAGE + len(self.messages))

    def _write(self, kernel: Kernel) -> _Written:
        k, routine = Writer(self.unit, self.number_message), kernel.routine
        work = routine.write(k, kernel) if isinstance(routine, CpuRoutine) else write_map(k, kernel)
        self.kernel_scratch = max(self.kernel_scratch, k.scratch_bytes)
        return _Written(self.unit.define(k, type(routine).__name__), k.arguments, work)

    def _write_run(self) -> Function:
        f, schedule = Function(self.unit), self.schedule
        context, sizes, buffers = (f.pointer_parameter() for _ in range(3))
        body = _Steps(self, f, context, context + Context.FRAME)
        ports = list(enumerate(schedule.inputs + schedule.outputs))
        for index, buffer in ports:
            if buffer not in self.layout.growing:
                body.frame[self.layout.word(buffer)] = buffers[index]
        for result, source in self.sources.items():
            own, shared = (self.layout.word(x) for x in (result, source))
            body.frame[own] = context[Context.IN_PLACE].ne(0).select(body.frame[shared], body.frame[own])
        if any(isinstance(step, Repeat) for step in flattened(schedule.steps)):
            context[Context.LAST_POLL] = f.clock()  # so that a short run never waits for the GIL
        body.write(schedule.steps, is_outermost=True)
        body.stop_on_error()
        late = [buffer for buffer in schedule.outputs if buffer in self.layout.growing]
        for index, dim in size_slots(schedule, late):
            sizes[index] = body.value(dim)
        for index, buffer in ports:
            if buffer in self.layout.growing:
                buffers[index] = body.frame[self.layout.word(buffer)]
        return f

    def _write_release(self) -> Function:
        f = Function(self.unit)
        frame = f.pointer_parameter() + Context.FRAME
        for word in self.layout.blocks:
            f.run("free", frame[word + Block.ALLOCATION])
        return f


class _Steps:
    """Writes steps into one function. Sizes that are bound late are computed where they are used."""

    def __init__(
        self, program: ProgramWriter, f: Function, context: Pointer, frame: Pointer, in_spread: bool = False
    ) -> None:
        self.program, self.layout, self.f = program, program.layout, f
        self.context, self.frame = context, frame
        self.in_spread = in_spread
        self._forget()

    def write(self, steps: Sequence[Step], *, is_outermost: bool = False) -> None:
        """Many steps go into functions of their own, which pass values on through the frame."""
        batches = list(_batches(steps))
        if len(batches) == 1:
            self._write_here(steps, is_outermost)
            return
        for batch in batches:
            f = Function(self.program.unit)
            part = _Steps(self.program, f, f.pointer_parameter(), f.pointer_parameter(), self.in_spread)
            part._write_here(batch, is_outermost)
            self.f.call(self.program.unit.define(f, "steps"), self.context, self.frame)
            self.stop_on_error()
        self._forget()

    def _write_here(self, steps: Sequence[Step], is_outermost: bool) -> None:
        self._forget()
        for step in steps:
            match step:
                case Kernel():
                    self._kernel(step)
                case Check():
                    self._check(step, is_outermost)
                case Read():
                    self._read(step)
                case Assign():
                    self._assign({symbol: self.value(dim) for symbol, dim in step.values.items()})
                case Swap():
                    a, b = (self.frame + self.layout.word(buffer) for buffer in (step.a, step.b))
                    for field in range(Block.WORDS):
                        a[field], b[field] = b[field], a[field]
                case Branch():
                    for holds in self.f.either(self.value(step.condition).ne(0)):
                        self.write(step.then if holds else step.otherwise)
                case Repeat():
                    self._repeat(step)
                case Spread():
                    self._spread(step)
        self._forget()

    def value(self, dim: Dim) -> Val:
        value = self._size(dim)
        self._size.stop_if_invalid()
        return value

    def stop_on_error(self) -> None:
        status = self.context[Context.STATUS]
        with self.f.if_(status.ne(0), rare=True):
            self.f.return_(status)

    def _forget(self) -> None:
        self._size = SizeEvaluator(self.f, self.context, lambda symbol: self.frame[self.layout.word(symbol)])
        self._provided: set[Dim] = set()

    def _assign(self, values: dict[Symbol, Val]) -> None:
        for symbol, value in values.items():
            self.frame[self.layout.word(symbol)] = value
        self._forget()

    def _entry(self, buffer: Buffer | None, number: Dim) -> tuple[int, int, int]:
        """A table's entry for an argument."""
        word, constant = self.layout.place(buffer)
        if isinstance(number, int):
            return word, ZERO, constant + number
        if not dims.is_late(number):
            self.program.plan.provide(number)
        elif number not in self._provided:
            self._provided.add(number)
            self.frame[self.layout.word(number)] = self._size(number)
        return word, self.layout.word(number), constant

    def _launch(self, written: _Written, info: KernelInfo, traffic: Dim) -> None:
        program, work = self.program, written.work
        header = work.units, work.cycles, len(program.kernels), work.operations, traffic
        program.kernels.append(info)
        table = self.f.symbol("tables") + 1 + len(program.tables)
        for buffer, number in [*((None, number) for number in header), *written.arguments]:
            program.tables += self._entry(buffer, number)
        self._size.stop_if_invalid()
        self.f.call(program.unit.shared(launch), self.context, self.frame, table, self.f.symbol(written.name))

    def _reserve(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            if buffer in self.layout.growing and not self.in_spread:
                block, is_movable = self.frame + self.layout.growing[buffer], buffer in self.program.sources
                shape = (1 - IN_PLACE, *buffer.shape) if is_movable else buffer.shape
                needed = self._size.byte_count(shape, buffer.dtype.itemsize)
                self._size.stop_if_invalid()
                with self.f.if_(needed > block[Block.CAPACITY], rare=True):
                    self.f.call(self.context.pointer(Context.RESERVE), self.context, block, needed, 1)
                if is_movable:
                    with self.f.if_(self.context[Context.IN_PLACE].eq(0)):
                        self.frame[self.layout.word(buffer)] = block[Block.ADDRESS]

    def _kernel(self, kernel: Kernel) -> None:
        self._reserve(kernel.writes)
        info = KernelInfo(type(kernel.routine).__name__, kernel.origin)
        self._launch(self.program.written[kernel], info, traffic(kernel))

    def _check(self, step: Check, is_outermost: bool) -> None:
        """What follows from the inputs' shapes is checked by the plan, before any kernel runs.

        Such a check may hold only if an earlier guard does, which the plan cannot test. An equality then
        waits for its turn. A bound keeps the plan's sizes from being negative, so it counts as a guard.
        """
        condition, program = step.condition, self.program
        is_early = is_outermost and not any(symbol.late for symbol in condition.uses)
        is_guard = condition.guard
        if is_early and not is_guard and program.has_late_guard:
            is_early = is_guard = condition.relation == "<="
        status = program.number_message(Message(where(step.origin), condition.message, is_guard))
        if is_early:
            program.plan.check(condition, status)
        else:
            program.has_late_guard |= is_guard
            write_check(self.f, self.context, self._size, condition, status)

    def _read(self, step: Read) -> None:
        self.stop_on_error()
        source, values = step.source, {}
        word, constant = self.layout.place(source.buffer)
        start = self.f.pointer(self.frame[word] + constant, memory_type(source.dtype))
        for index, symbol in enumerate(step.symbols):
            element = decode(start[self.value(source.load.offset + index * source.strides[0])], source.dtype)
            values[symbol] = element.to(DType.INT64).at_least(symbol.low).at_most(symbol.high)
        self._assign(values)

    def _repeat(self, step: Repeat) -> None:
        f = self.f
        count = self.value(step.count)
        self._assign({step.index: f.number(0)})
        with f.while_(lambda: (self.value(step.index) < count) & self.value(step.condition).ne(0)):
            self.write(step.body)
            self.stop_on_error()
            self._assign({step.index: self.value(step.index) + 1})
            if not self.in_spread:
                self._poll()

    def _poll(self) -> None:
        """Lets the caller stop the run, if it has not been asked for a while."""
        f, context = self.f, self.context
        now = f.clock()
        is_recent = (now - context[Context.LAST_POLL]).is_index_below(_TICKS_PER_POLL[f.machine.architecture])
        with f.if_(~is_recent & context[Context.POLL].ne(0), rare=True):
            context[Context.LAST_POLL] = now
            with f.if_(f.call(context.pointer(Context.POLL)).ne(0)):
                fail(f, context, Status.INTERRUPTED)

    def _spread(self, step: Spread) -> None:
        """A kernel whose unit is one task, on a copy of the frame in the thread's scratch."""
        program = self.program
        self._reserve(list(dict.fromkeys(x for inner in flattened([step]) for x in inner.writes)))
        k = Writer(program.unit, program.number_message)
        private, offset = {}, program.kernel_scratch
        for buffer in program.storage.private[step]:
            private[buffer] = k.scratch_base + offset
            offset += aligned(buffer.most_bytes)
        program.private_scratch = max(program.private_scratch, offset - program.kernel_scratch)
        frame = (k.scratch_base + offset).of(DType.INT64)
        k.call("memcpy", frame.address, k.frame.address, 8 * k.symbol("tables")[0])
        frame[SCRATCH] = k.scratch_base.address
        for buffer, pointer in private.items():
            frame[self.layout.word(buffer)] = pointer.address

        inner = _Steps(program, k, k.context, frame, in_spread=True)
        start: Dim = 0
        earlier = len(program.kernels)
        for tasks in step.groups:
            begin, end = k.size(start), k.size(start + tasks.count)
            for unit in k.range(k.first.at_least(begin), k.last.at_most(end)):
                inner._assign({tasks.index: k.number(unit - begin)})
                inner.write(tasks.body)
            start = start + tasks.count
        first = step.groups[0]
        work = Work(start, dims.substitute(self._cycles(first.body), {first.index: 0}))
        written = _Written(program.unit.define(k, "Spread"), k.arguments, work)
        self._launch(written, KernelInfo("Spread", step.origin, len(program.kernels) - earlier), 0)

    def _cycles(self, steps: Sequence[Step]) -> Dim:
        total: Dim = 0
        for step in steps:
            if isinstance(step, Kernel):
                work = self.program.written[step].work
                total = total + work.units * work.cycles
            elif isinstance(step, Repeat):
                total = total + step.count * dims.substitute(self._cycles(step.body), {step.index: 0})
        return total


def _batches(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Runs of steps that each fit one function, with the steps nested in them."""
    batch: list[Step] = []
    length = 0
    for step in steps:
        count = sum(1 for _ in flattened([step]))
        if batch and length + count > _STEPS_PER_FUNCTION:
            yield batch
            batch, length = [], 0
        batch.append(step)
        length += count
    yield batch
