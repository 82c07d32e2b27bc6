"""Runs an `Artifact`. Checking the inputs and making the outputs is native code too."""

from __future__ import annotations

import ctypes
import struct
import time
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.errors import GuardFailed, InputError
from graphkiln.runtime import system, topology
from graphkiln.runtime.abi import MAX_DETAILS, MAX_THREADS, NEEDS_ROOM, Binding, Context, Port, Status
from graphkiln.runtime.artifact import Artifact
from graphkiln.runtime.image import LoadedImage
from graphkiln.runtime.memory import Lender
from graphkiln.runtime.numpy_layout import array_constructor
from graphkiln.runtime.pool import process_pool
from graphkiln.runtime.program import Executable, Tensors

if TYPE_CHECKING:
    from graphkiln.runtime.profile import Profile

_ONE_ARGUMENT = 8  # CPython's METH_O
_TAKES_TWO_POINTERS = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class NativeExecutable(Executable):
    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        self.artifact, self.inputs, self.outputs = artifact, artifact.inputs, artifact.outputs
        self.threads = min(int(threads or topology.usable_cores()), MAX_THREADS)
        self.growths, self._bound = artifact.growths, _Bound(artifact, self.threads)
        self.attempt = self._bound.attempt  # type: ignore[assignment,method-assign]

    def run(self, inputs: Tensors) -> Tensors:
        return self._bound.run(inputs)

    def run_into(self, inputs: Tensors, out: Tensors) -> Tensors:
        return self._bound.run(inputs, out)

    def run_in_place(self, inputs: Tensors, room: int, out: Tensors | None = None) -> Tensors | int | None:
        result = self._bound.call(inputs, out, room)
        if not isinstance(result, bytes):
            return result
        status, rows = struct.unpack_from("2q", result)
        number = status - Status.FIRST_MESSAGE
        return rows if number >= 0 and self.artifact.messages[number].template == NEEDS_ROOM else None

    def release_memory(self) -> None:
        self._bound.release_memory()

    def error_from(self, record: bytes) -> InputError:
        return _error_from(self.artifact, record)

    def profile(self, inputs: Tensors, runs: int) -> Profile:
        from graphkiln.runtime.profile import Profile, kernel_profiles, memory_gbps  # off the path of a start

        counters = np.zeros((len(self.artifact.kernels), 3), np.int64)  # as `Context.PROFILE` describes
        bound = _Bound(self.artifact, self.threads, counters.ctypes.data)
        bound.run(inputs)
        counters[:] = 0
        start, first_tick = time.perf_counter(), bound.clock()
        for _ in range(runs):
            bound.run(inputs)
        seconds, ticks = time.perf_counter() - start, bound.clock() - first_tick
        seconds_per_tick = seconds / max(ticks, 1)
        means = (counters * [seconds_per_tick, 1, 1] / runs).tolist()
        kernels = kernel_profiles(self.artifact.kernels, means)
        return Profile(seconds / runs, kernels, self.threads, bound.peak_gflops(), memory_gbps())


class _Bound:
    """A program's code, tied to its weights and to the contexts that its callers use."""

    def __init__(self, artifact: Artifact, threads: int, counters: int = 0) -> None:
        self._artifact, self._threads = artifact, threads
        self._pool, self._code = process_pool(artifact.support), LoadedImage(artifact.program)
        support = self._pool.exports
        specs = [*artifact.inputs.items(), *artifact.outputs.items()]
        self._ports = [(name, spec.dtype) for name, spec in specs]  # the binding borrows these objects
        self._words = words = (ctypes.c_int64 * (Binding.PORTS + Port.WORDS * len(specs)))()
        ranks = [len(spec.shape or ()) for _, spec in specs]
        first_sizes = list(accumulate(ranks, initial=0))
        blocks = [0] * len(artifact.inputs) + artifact.late_blocks
        sources = {name: index for index, name in enumerate(artifact.inputs)}
        results = {name: index for index, name in enumerate(artifact.outputs, len(sources))}
        self._lenders = {index: Lender() for index in results.values()}
        growing: dict[int, dict[Port, int]] = {}
        for input, output, axis in artifact.growths:
            growing[sources[input]] = {Port.AXIS: axis}
            growing[results[output]] = {Port.AXIS: axis, Port.SOURCE: sources[input]}
        for index, (name, dtype) in enumerate(self._ports):
            port = {
                Port.NAME: id(name),
                Port.DTYPE: id(dtype),
                Port.SCALAR_TYPE: id(dtype.type),
                Port.ITEM_BYTES: dtype.itemsize,
                Port.RANK: ranks[index],
                Port.FIRST_SIZE: first_sizes[index],
                Port.BLOCK: blocks[index],
                Port.AXIS: -1,
                Port.LENDER: id(self._lenders.get(index)),
            } | growing.get(index, {})
            for offset, value in port.items():
                words[Binding.PORTS + index * Port.WORDS + offset] = value
        fields: dict[int, int] = {
            Context.WEIGHTS: artifact.weights.ctypes.data,
            Context.BORROWED: artifact.lender.weights.ctypes.data if artifact.lender else 0,
            Context.POOL: self._pool.address,
            Context.THREADS: threads,
            Context.PARALLEL: support["parallel"],
            Context.RESERVE: support["reserve"],
            Context.ADVISE: system.huge_page_function(),
            Context.POLL: support["poll"],
            Context.PROFILE: counters,
            Binding.PLAN: self._code.exports["plan"],
            Binding.RUN: self._code.exports["run"],
            Binding.CONTEXT_WORDS: artifact.context_words,
            Binding.INPUTS: len(artifact.inputs),
            Binding.OUTPUTS: len(artifact.outputs),
            Binding.SIZE_WORDS: sum(ranks),
            Binding.OBJECT_HEAD: object.__basicsize__,
            Binding.NONE: id(None),
            Binding.DICT_TYPE: id(dict),
            Binding.ARRAY_TYPE: id(np.ndarray),
            Binding.NEW_ARRAY: array_constructor(),
        }
        for field, value in fields.items():
            words[field] = value
        self.attempt = _builtin(support["attempt"], ctypes.addressof(words))
        self._call = _builtin(support["call"], ctypes.addressof(words))
        self.clock = ctypes.PYFUNCTYPE(ctypes.c_int64)(support["clock"])
        self._discard = _TAKES_TWO_POINTERS(support["discard"])

    def run(self, inputs: Tensors, out: Tensors | None = None) -> Tensors:
        arrays = {name: inputs[name].view(dtype) for name, dtype in self._ports[: len(inputs)]}
        result = self.call(arrays, out, -1)
        if isinstance(result, dict):
            return result
        raise _error_from(self._artifact, result)

    def call(self, inputs: Tensors, out: Tensors | None, room: int) -> Tensors | bytes | None:
        self._pool.provide(self._threads)
        return self._call((inputs, out or {}, room))

    def peak_gflops(self, trips: int = 200_000) -> float:
        multiply = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self._code.exports["multiply_at_peak"])
        rates = []
        for _ in range(10):
            start = time.perf_counter()
            rates.append(multiply(trips) / (time.perf_counter() - start) / 1e9)
        return max(rates)

    def release_memory(self) -> None:
        self._discard(self._words, self._code.exports["release"])
        for lender in self._lenders.values():
            lender.release_memory()

    def __del__(self) -> None:
        if hasattr(self, "_discard"):
            self.release_memory()


def _error_from(artifact: Artifact, record: bytes | None) -> InputError:
    status, *details = struct.unpack(f"{1 + MAX_DETAILS}q", record) if record else [Status.MISMATCH]
    if status == Status.OUT_OF_MEMORY:
        needed = f"{details[0]:,} bytes" if details[0] > 0 else "more than can be allocated"
        return InputError(f"out of memory: these inputs call for {needed}")
    if status == Status.MISMATCH:
        return InputError(f"the inputs' shapes do not suit {artifact.inputs}")
    where, template, is_guard = artifact.messages[status - Status.FIRST_MESSAGE]
    return (GuardFailed if is_guard else InputError)(where + template.format(*details))


@cache
def _method_definition(function: int) -> Any:
    """CPython's `PyMethodDef`: a name, a function, how it is called, and no docstring."""
    definition = (ctypes.c_char_p * 4)(b"run", *map(ctypes.c_char_p, (function, _ONE_ARGUMENT, None)))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # functions read it even while they are freed
    return definition


def _builtin(function: int, binding: int) -> Callable[[Any], Any]:
    """A Python function that is the native `function(binding, argument)`, with no ctypes in between."""
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(_method_definition(function), binding, None)
