"""A CPython function that runs a program on a dict of arrays. For a tiny model, the call is the latency."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.ir import DType
from graphkiln.runtime.abi import (
    CONTIGUOUS_AND_ALIGNED,
    DTYPE_BYTE_ORDER,
    MAX_DETAILS,
    STOP_CHECK,
    WRITEABLE,
    Array,
    Binding,
    Block,
    Context,
    Pool,
    Port,
    Status,
)
from graphkiln.targets.cpu.emit import Function, Int, Pointer, Val
from graphkiln.targets.cpu.native.pool import pause

_RAISED = -1  # in place of a status: a Python exception is set
_LEAST_LENT_BYTES = 1 << 16  # of an output that grows: `malloc` itself reuses smaller blocks
_LEAST_MAPPED_BYTES = 30 << 20  # of any output: `malloc` gets fresh pages for this much, every time
_LEAST_HANDED_BYTES = 2 << 20  # a smaller output is copied while it is still in cache


class _Call:
    """One call's state. A context's tail holds the sizes, the buffers and the arrays that own them."""

    def __init__(self, f: Function, binding: Pointer, context: Pointer) -> None:
        self.f, self.binding, self.context = f, binding, context
        self.inputs = binding[Binding.INPUTS]
        self.count = self.inputs + binding[Binding.OUTPUTS]
        self.sizes = context + binding[Binding.CONTEXT_WORDS]
        self.buffers = self.sizes + binding[Binding.SIZE_WORDS]
        self.arrays = self.buffers + self.count

    def ports(self, start: Int, stop: Int) -> Iterator[tuple[Int, Pointer]]:
        for index in self.f.range(start, stop):
            yield index, self.binding + Binding.PORTS + index * int(Port.WORDS)

    def fields(self, python_object: Val) -> Pointer:
        return self.f.pointer(python_object + self.binding[Binding.OBJECT_HEAD])

    def return_if(self, condition: Val, status: Int) -> None:
        with self.f.if_(condition, rare=True):
            self.f.return_(status)

    def take_inputs(self, given: Val) -> None:
        f, binding = self.f, self.binding
        self.return_if(self.fields(given)[Array.TYPE].ne(binding[Binding.DICT_TYPE]), Status.MISMATCH)
        self.return_if(f.call("PyDict_Size", given).ne(self.inputs), Status.MISMATCH)
        for index, port in self.ports(0, self.inputs):
            item = f.call("PyDict_GetItem", given, port[Port.NAME])
            self.return_if(item.eq(0), Status.MISMATCH)
            array = self.fields(item)
            self.return_if(array[Array.TYPE].ne(binding[Binding.ARRAY_TYPE]), Status.MISMATCH)
            dtype, rank = self.fields(array[Array.DTYPE]), port[Port.RANK]
            differs = dtype[0].ne(port[Port.SCALAR_TYPE])
            differs |= dtype.of(DType.UINT8)[DTYPE_BYTE_ORDER].eq(ord(">"))
            differs |= _c_int(array + Array.RANK).ne(rank)
            self.return_if(differs, Status.MISMATCH)
            for is_roomy in f.either(self.context[Context.ROOM].ne(0) & (port[Port.AXIS] >= 0)):
                if is_roomy:
                    self._require_room(array, port)
                else:
                    flags = _c_int(array + Array.FLAGS) & CONTIGUOUS_AND_ALIGNED
                    self.return_if(flags.ne(CONTIGUOUS_AND_ALIGNED), Status.MISMATCH)
            for axis in f.range(rank):
                self.sizes[port[Port.FIRST_SIZE] + axis] = array.pointer(Array.SHAPE)[axis]
            f.run("Py_IncRef", item)
            self.arrays[index], self.buffers[index] = item, array[Array.DATA]

    def _require_room(self, array: Pointer, port: Pointer) -> None:
        """It must be the first rows of an array that has the room. Its caller may have reshaped it."""
        self.return_if(array[Array.BASE].eq(0), Status.MISMATCH)
        whole, room = self.fields(array[Array.BASE]), self.context[Context.ROOM]
        self.return_if(whole[Array.TYPE].ne(self.binding[Binding.ARRAY_TYPE]), Status.MISMATCH)
        differs = whole[Array.DATA].ne(array[Array.DATA]) | _c_int(whole + Array.RANK).ne(port[Port.RANK])
        self.return_if(differs, Status.MISMATCH)
        for axis in self.f.range(port[Port.RANK]):
            wanted = port[Port.AXIS].eq(axis).select(room, array.pointer(Array.SHAPE)[axis])
            self.return_if(whole.pointer(Array.SHAPE)[axis].ne(wanted), Status.MISMATCH)

    def take_outputs(self, offered: Val) -> None:
        """Use the arrays in a dict that have the right shapes. Python has checked all else about them."""
        f = self.f
        for index, port in self.ports(self.inputs, self.count):
            item = f.call("PyDict_GetItem", offered, port[Port.NAME])
            with f.if_(item.ne(0) & port[Port.BLOCK].eq(0)):
                array, rank = self.fields(item), port[Port.RANK]
                fits = f.variable(_c_int(array + Array.RANK).eq(rank))
                for axis in f.range(fits.value.select(rank, 0)):
                    wanted = self.sizes[port[Port.FIRST_SIZE] + axis]
                    fits.value &= array.pointer(Array.SHAPE)[axis].eq(wanted)
                with f.if_(fits.value):
                    f.run("Py_IncRef", item)
                    self.arrays[index], self.buffers[index] = item, array[Array.DATA]

    def make_outputs(self, *, late: bool) -> None:
        f = self.f
        for index, port in self.ports(self.inputs, self.count):
            for _ in filter(None, f.either(late and port[Port.BLOCK].ne(0))):
                self._hand_over(index, port)
            with f.if_(port[Port.BLOCK].ne(0).eq(late) & self.arrays[index].eq(0)):
                for in_place in f.either(self.context[Context.IN_PLACE].ne(0) & (port[Port.AXIS] >= 0)):
                    if in_place:
                        self._make_view(index, port)
                    else:
                        self._make_output(index, port, late)
                self.buffers[index] = self.fields(self.arrays[index])[Array.DATA]

    def _make_view(self, index: Int, port: Pointer) -> None:
        """Of its input's memory. Its base is not the input, or a stream would keep a chain of them all."""
        source = self.arrays[port[Port.SOURCE]]
        owner = self.context[Context.ROOM].ne(0).select(self.fields(source)[Array.BASE], source)
        self.f.run("Py_IncRef", owner)
        self._make_array(
            index, port, owner, self.fields(owner)[Array.DATA], self.fields(owner)[Array.STRIDES]
        )

    def _make_output(self, index: Int, port: Pointer, late: bool) -> None:
        f = self.f
        size, owner, data = self._byte_count(port), f.variable(0), f.variable(0)
        with f.if_(size >= (port[Port.AXIS] >= 0).select(_LEAST_LENT_BYTES, _LEAST_MAPPED_BYTES)):
            number = f.call("PyLong_FromLongLong", size)
            self.return_if(number.eq(0), _RAISED)
            owner.value = f.call("PyObject_CallOneArg", port[Port.LENDER], number)
            f.run("Py_DecRef", number)
            self.return_if(owner.value.eq(0), _RAISED)
            with f.if_(owner.value.eq(self.binding[Binding.NONE]), rare=True):
                f.run("Py_DecRef", owner.value)
                owner.value = f.number(0)
            with f.if_(owner.value.ne(0)):
                data.value = self.fields(owner.value)[Array.DATA]
        self._make_array(index, port, owner.value, data.value, 0)
        if late:
            f.call("memcpy", self.fields(self.arrays[index])[Array.DATA], self.buffers[index], size)

    def _hand_over(self, index: Int, port: Pointer) -> None:
        """A large late output takes its block with it, if it fills most of that."""
        f, block, size = self.f, self.context + port[Port.BLOCK], self._byte_count(port)
        is_worthwhile = (size >= _LEAST_HANDED_BYTES) & (size >= block[Block.CAPACITY] >> 1)
        is_from_malloc = block[Block.ALLOCATION].ne(0) & block[Block.ADDRESS].eq(self.buffers[index])
        with f.if_(is_worthwhile & is_from_malloc & (port[Port.AXIS] < 0)):
            owner = f.call("PyCapsule_New", block[Block.ALLOCATION], 0, f.symbol(f.unit.shared(_free_block)))
            self.return_if(owner.eq(0), _RAISED)
            for field in range(Block.WORDS):
                block[field] = 0
            self._make_array(index, port, owner, self.buffers[index], 0)

    def _byte_count(self, port: Pointer) -> Val:
        size = self.f.variable(port[Port.ITEM_BYTES])
        for axis in self.f.range(port[Port.RANK]):
            size.value *= self.sizes[port[Port.FIRST_SIZE] + axis]
        return size.value

    def _make_array(self, index: Int, port: Pointer, owner: Val, data: Val, strides: Int) -> None:
        """In the memory of `owner`, whose reference it takes over, or else in memory of its own."""
        f, binding = self.f, self.binding
        f.run("Py_IncRef", port[Port.DTYPE])
        rank, shape = port[Port.RANK].to(DType.INT32), self.sizes + port[Port.FIRST_SIZE]
        layout = rank, shape, strides, data, owner.ne(0).select(WRITEABLE, 0).to(DType.INT32), 0
        array = f.call(
            binding.pointer(Binding.NEW_ARRAY), binding[Binding.ARRAY_TYPE], port[Port.DTYPE], *layout
        )
        with f.if_(array.eq(0), rare=True):
            f.run("PyErr_Clear")
            f.run("Py_DecRef", owner)
            self.context[Context.DETAILS] = -1
            f.return_(Status.OUT_OF_MEMORY)
        self.arrays[index], self.fields(array)[Array.BASE] = array, owner


def _free_block(f: Function) -> None:
    f.run("free", f.call("PyCapsule_GetPointer", f.integer_parameter(), 0))


def _c_int(field: Pointer) -> Val:
    return field.of(DType.INT32)[0].to(DType.INT64)


def _compute(f: Function) -> None:
    """Gives a status. The arrays that it took or made are left in the context, whatever that is."""
    call = _Call(f, f.pointer_parameter(), f.pointer_parameter())
    given, offered = f.integer_parameter(), f.integer_parameter()
    call.take_inputs(given)
    status = f.call(call.binding.pointer(Binding.PLAN), call.context, call.sizes)
    call.return_if(status.ne(0), status)
    with f.if_(offered.ne(0), rare=True):
        call.take_outputs(offered)
    call.make_outputs(late=False)
    thread = f.call("PyEval_SaveThread")
    status = f.call(call.binding.pointer(Binding.RUN), call.context, call.sizes, call.buffers)
    f.run("PyEval_RestoreThread", thread)
    call.return_if(status.ne(0), status.eq(Status.INTERRUPTED).select(_RAISED, status))
    call.make_outputs(late=True)


@contextmanager
def _locked(f: Function, binding: Pointer) -> Iterator[None]:
    """Only a Python built without the GIL ever has to wait here."""
    with f.while_(lambda: (binding + Binding.IDLE_LOCK).update_atomic("xchg", 1).ne(0)):
        pause(f)
    yield
    (binding + Binding.IDLE_LOCK).release()


def _idle_context(f: Function, binding: Pointer) -> Pointer:
    with _locked(f, binding):
        context = f.variable(binding[Binding.IDLE])
        with f.if_(context.value.ne(0)):
            binding[Binding.IDLE] = f.pointer(context.value)[Context.NEXT_IDLE]
    with f.if_(context.value.eq(0), rare=True):
        ports = binding[Binding.INPUTS] + binding[Binding.OUTPUTS]
        words = binding[Binding.CONTEXT_WORDS] + binding[Binding.SIZE_WORDS] + 2 * ports
        context.value = f.call("calloc", words, 8)
        with f.if_(context.value.eq(0)):
            f.return_(f.call("PyErr_NoMemory"))
        f.call("memcpy", context.value, binding.address, 8 * Context.STATUS)
    return f.pointer(context.value)


def _invoke(f: Function) -> None:
    """Gives the outputs. If the inputs are not exactly right it gives None, or else the error record."""
    binding = f.pointer(f.call("PyLong_AsVoidPtr", f.integer_parameter()))
    given, offered, room = (f.integer_parameter() for _ in range(3))
    none = binding[Binding.NONE]
    with f.if_(binding.pointer(Context.POOL)[Pool.WORKERS] + 1 < binding[Context.THREADS], rare=True):
        f.run("Py_IncRef", none)
        f.return_(none)  # so that Python starts the workers
    context = _idle_context(f, binding)
    context[Context.IN_PLACE], context[Context.ROOM] = (room >= 0).to(DType.INT64), room.at_least(0)
    status = f.call(f.unit.shared(_compute), binding, context, given, offered)

    call, result = _Call(f, binding, context), f.variable(0)
    with f.if_(status.eq(Status.OK)):
        result.value = f.call("PyDict_New")
        for index, port in call.ports(call.inputs, result.value.eq(0).select(0, call.count)):
            f.run("PyDict_SetItem", result.value, port[Port.NAME], call.arrays[index])
    with f.if_(status > 0, rare=True):
        context[Context.STATUS] = status
        for explaining in f.either(status.ne(Status.MISMATCH)):
            if explaining:
                record = context + Context.STATUS
                result.value = f.call("PyBytes_FromStringAndSize", record, 8 * (1 + MAX_DETAILS))
            else:
                f.run("Py_IncRef", none)
                result.value = none
    for index in f.range(call.count):
        f.run("Py_DecRef", call.arrays[index])
        call.arrays[index] = 0
    with _locked(f, binding):
        context[Context.NEXT_IDLE], binding[Binding.IDLE] = binding[Binding.IDLE], context.address
    f.return_(result.value)


def attempt(f: Function) -> None:
    """Takes the inputs alone."""
    f.return_(f.call(f.unit.shared(_invoke), f.integer_parameter(), f.integer_parameter(), 0, -1))


def call(f: Function) -> None:
    """Takes the inputs, arrays to use as outputs, and `Context.ROOM` for a run in place or else -1."""
    binding, arguments = f.integer_parameter(), f.integer_parameter()
    given, offered, room = (f.call("PyTuple_GetItem", arguments, index) for index in range(3))
    f.return_(f.call(f.unit.shared(_invoke), binding, given, offered, f.call("PyLong_AsLongLong", room)))


def discard(f: Function) -> None:
    """Free a binding's contexts, apart from those that callers are using."""
    binding, release = f.pointer_parameter(), f.pointer_parameter()
    with _locked(f, binding):
        idle = f.variable(binding[Binding.IDLE])
        binding[Binding.IDLE] = 0
    with f.while_(lambda: idle.value.ne(0)):
        context = f.pointer(idle.value)
        idle.value = context[Context.NEXT_IDLE]
        f.call(release, context)
        f.run("free", context.address)


def poll(f: Function) -> None:
    """Let Python handle signals, such as Ctrl-C, and call the check that `runtime/stopping.py` has left."""
    state = f.call("PyGILState_Ensure", returns=DType.INT32)
    raised = f.variable(f.call("PyErr_CheckSignals", returns=DType.INT32).ne(0))
    thread_dict = f.call("PyThreadState_GetDict")
    with f.if_(~raised.value & thread_dict.ne(0)):
        key = f.stack(len(STOP_CHECK) + 1, DType.UINT8)
        for index, letter in enumerate(f"{STOP_CHECK}\0".encode()):
            key[index] = letter
        check = f.call("PyDict_GetItemString", thread_dict, key)
        with f.if_(check.ne(0)):
            result = f.call("PyObject_CallNoArgs", check)
            raised.value = result.eq(0)
            f.run("Py_DecRef", result)
    f.run("PyGILState_Release", state)
    f.return_(raised.value.to(DType.INT64))


def clock(f: Function) -> None:
    f.return_(f.clock())
