"""The functions that a C program calls. They do for it what `runtime` does for Python, on Linux."""

from __future__ import annotations

import string
from enum import IntEnum, auto

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.ir import DType
from graphkiln.runtime.abi import MAX_DETAILS, MAX_THREADS, Block, Context, Pool, Seat, Status
from graphkiln.runtime.artifact import Message
from graphkiln.targets.cpu.emit import Function, Int, Pointer, Val
from graphkiln.targets.cpu.native import memory, pool
from graphkiln.targets.cpu.program.driver import ProgramWriter

_SPINS = 10_000  # from 0.1 to 0.5 ms
_ALIGNMENT, _MESSAGE_BYTES = 128, 512
_SEEK_END, _PROT_READ, _MAP_PRIVATE, _SC_NPROCESSORS_ONLN = 2, 1, 2, 84

_COMMON_MESSAGES = {
    Status.OK: "no error",
    Status.MISMATCH: "the inputs' shapes do not suit the model",
    Status.OUT_OF_MEMORY: "out of memory",
    Status.INTERRUPTED: "interrupted",
}


class Worker(IntEnum):
    SEMAPHORE = 0
    THREAD = 4
    MODEL = auto()
    SEAT = auto()
    MUST_STOP = auto()
    WORDS = auto()


class Model(IntEnum):
    """What `create` allocates. After the context come the sizes, the buffers, and two blocks an output."""

    POOL = 0
    WORKERS = Pool.SEATS + MAX_THREADS * Seat.WORDS
    MESSAGE = WORKERS + MAX_THREADS * Worker.WORDS
    TURN = MESSAGE + _MESSAGE_BYTES // 8  # which of its two blocks each output is in
    CONTEXT = TURN + 8


class Entry:
    def __init__(self, program: ProgramWriter, weight_bytes: int, weights_tag: int) -> None:
        self._program, self._unit = program, program.unit
        self._weight_bytes, self._weights_tag = weight_bytes, weights_tag
        self._inputs, self._outputs = program.schedule.inputs, program.schedule.outputs
        ranks = [len(buffer.shape) for buffer in self._inputs + self._outputs]
        self.rank = max(1, *ranks)  # of the header's tensor
        self._first_sizes = np.cumsum([0, *ranks]).tolist()
        self._sizes = Model.CONTEXT + Context.FRAME + program.layout.length
        self._buffers = self._sizes + sum(ranks)
        self._blocks = self._buffers + len(ranks)
        self._words = self._blocks + 2 * len(self._outputs) * Block.WORDS

    def define(self, prefix: str) -> None:
        functions = {}
        for write in (self._create, self._run, self._error, self._destroy):
            functions[prefix + write.__name__] = function = Function(self._unit)
            write(function)
        if taken := functions.keys() & self._unit.declarations.keys():
            raise GraphkilnError(f"the library cannot be named {prefix!r}, since {min(taken)} belongs to C")
        self._unit.publish(functions)

    def _create(self, f: Function) -> None:
        path, threads = f.pointer_parameter(), f.integer_parameter()
        threads = (threads > 0).select(threads, f.call("sysconf", f"i32 {_SC_NPROCESSORS_ONLN}"))
        weights = self._map_weights(f, path)
        size = -(-self._words * 8 // _ALIGNMENT) * _ALIGNMENT
        address = f.call("aligned_alloc", _ALIGNMENT, size)
        with f.if_(address.eq(0)):
            f.run("munmap", weights, self._weight_bytes)
            f.return_(0)
        f.call("memset", address, "i32 0", size)
        model = f.pointer(address)
        context = model + Model.CONTEXT
        context[Context.WEIGHTS], context[Context.POOL] = weights, address
        context[Context.PARALLEL] = f.symbol(self._unit.shared(pool.parallel)).address
        context[Context.RESERVE] = f.symbol(self._unit.shared(memory.reserve)).address
        for field, write in ((Pool.SLEEP, _sleep), (Pool.WAKE, _wake), (Pool.YIELD, _yield)):
            model[field] = f.symbol(self._unit.shared(write)).address
        model[Pool.SPINS] = _SPINS
        self._start_workers(f, model, threads.at_most(MAX_THREADS))
        context[Context.THREADS] = model[Pool.WORKERS] + 1
        f.return_(address)

    def _start_workers(self, f: Function, model: Pointer, threads: Val) -> None:
        """As many as the system allows."""
        for _ in f.range(1, threads):
            seat = model[Pool.WORKERS] + 1
            worker = _worker(model, seat)
            worker[Worker.MODEL], worker[Worker.SEAT] = model.address, seat
            model[Pool.SEATS + Seat.SEMAPHORE + seat * int(Seat.WORDS)] = worker.address
            f.run("sem_init", worker, "i32 0", "i32 1")
            start = f.symbol(self._unit.shared(_start_worker))
            refused = f.call("pthread_create", worker + Worker.THREAD, 0, start, worker, returns=DType.INT32)
            model[Pool.WORKERS] = refused.eq(0).select(seat, seat - 1)

    def _map_weights(self, f: Function, path: Pointer) -> Val:
        file = f.call("open", path, "i32 0", returns=DType.INT32)
        with f.if_(file < 0):
            f.return_(0)
        size, weights = self._weight_bytes, f.variable(-1)
        with f.if_(f.call("lseek", file, 0, f"i32 {_SEEK_END}").eq(size)):
            weights.value = f.call("mmap", 0, size, f"i32 {_PROT_READ}", f"i32 {_MAP_PRIVATE}", file, 0)
        f.run("close", file)
        with f.if_(weights.value.eq(-1)):
            f.return_(0)
        with f.if_(f.pointer(weights.value + size)[-1].ne(self._weights_tag)):
            f.run("munmap", weights.value, size)
            f.return_(0)
        return weights.value

    def _run(self, f: Function) -> None:
        model, inputs, outputs = (f.pointer_parameter() for _ in range(3))
        context, sizes, buffers = (model + start for start in (Model.CONTEXT, self._sizes, self._buffers))
        turn = 1 - model[Model.TURN]

        def stop_unless_ok(status: Val) -> None:
            with f.if_(status.ne(0), rare=True):
                context[Context.STATUS] = status
                f.return_(status)

        def place_outputs(*, late: bool) -> None:
            for index, buffer in enumerate(self._outputs):
                if (buffer in self._program.layout.growing) != late:
                    continue
                port, tensor = len(self._inputs) + index, outputs + index * (1 + self.rank)
                size = f.number(buffer.dtype.itemsize)
                for axis in range(len(buffer.shape)):
                    tensor[1 + axis] = extent = sizes[self._first_sizes[port] + axis]
                    size = _saturating_product(f, size, extent)
                block = model + self._blocks + (turn + 2 * index) * int(Block.WORDS)
                stop_unless_ok(f.call(context.pointer(Context.RESERVE), context, block, size.at_least(1), 0))
                if late:
                    f.call("memcpy", block[Block.ADDRESS], buffers[port], size)
                tensor[0] = buffers[port] = block[Block.ADDRESS]

        for port, buffer in enumerate(self._inputs):
            tensor = inputs + port * (1 + self.rank)
            buffers[port] = tensor[0]
            for axis in range(len(buffer.shape)):
                sizes[self._first_sizes[port] + axis] = tensor[1 + axis]
        stop_unless_ok(f.call(f.symbol("plan"), context, sizes))
        place_outputs(late=False)
        stop_unless_ok(f.call(f.symbol("run"), context, sizes, buffers))
        place_outputs(late=True)
        model[Model.TURN] = turn

    def _error(self, f: Function) -> None:
        model = f.pointer_parameter()
        common = [Message(text, "", False) for text in _COMMON_MESSAGES.values()]
        formats = [_printf_format(message) for message in (*common, *self._program.messages)]
        starts = np.cumsum([0, *map(len, formats)]).tolist()
        text = b"".join(formats)
        self._unit.table("formats", np.frombuffer(text + bytes(-len(text) % 8), "<i8").tolist())
        self._unit.table("format_starts", starts)
        context, buffer = model + Model.CONTEXT, model + Model.MESSAGE
        chosen = f.symbol("formats").of(DType.UINT8) + f.symbol("format_starts")[context[Context.STATUS]]
        details = ", ".join(context[Context.DETAILS + index].typed for index in range(MAX_DETAILS))
        signature = "ptr, i64, ptr, ..."
        self._unit.declarations["snprintf"] = f"declare i32 @snprintf({signature})"
        arguments = f"{buffer.typed}, i64 {_MESSAGE_BYTES}, {chosen.typed}, {details}"
        f.assign(f"call i32 ({signature}) @snprintf({arguments})")
        f.return_(buffer.address)

    def _destroy(self, f: Function) -> None:
        model = f.pointer_parameter()
        with f.if_(model.address.eq(0)):
            f.return_()
        for seat in f.range(1, model[Pool.WORKERS] + 1):
            worker = _worker(model, seat)
            (worker + Worker.MUST_STOP).update_atomic("xchg", 1)
            f.run("sem_post", worker)
            f.run("pthread_join", worker[Worker.THREAD], 0)
            f.run("sem_destroy", worker)
        for block in f.range(self._blocks, self._words, int(Block.WORDS)):
            f.run("free", model[block + int(Block.ALLOCATION)])
        f.call(f.symbol("release"), model + Model.CONTEXT)
        f.run("munmap", model[Model.CONTEXT + Context.WEIGHTS], self._weight_bytes)
        f.run("free", model.address)


def _worker(model: Pointer, seat: Int) -> Pointer:
    return model + Model.WORKERS + seat * int(Worker.WORDS)


def _start_worker(f: Function) -> None:
    worker = f.pointer_parameter()
    f.call(f.unit.shared(pool.serve), worker.pointer(Worker.MODEL), worker[Worker.SEAT])


def _sleep(f: Function) -> None:
    worker = f.pointer_parameter()
    with f.while_(lambda: f.call("sem_wait", worker, returns=DType.INT32).ne(0)):
        pass  # a signal interrupted it
    f.return_(1 - (worker + Worker.MUST_STOP).load_atomic())


def _wake(f: Function) -> None:
    f.run("sem_post", f.pointer_parameter())


def _yield(f: Function) -> None:
    f.run("sched_yield")


def _saturating_product(f: Function, a: Val, b: Val) -> Val:
    return f.call("llvm.smul.fix.sat.i64", a, b, "i32 0")


def _printf_format(message: Message) -> bytes:
    """The fields of a template are its details, in order."""
    text = message.where.replace("%", "%%")
    for literal, field, _, _ in string.Formatter().parse(message.template):
        text += literal.replace("%", "%%") + ("" if field is None else "%ld")
    return text.replace("\0", "").encode(errors="replace") + b"\0"
