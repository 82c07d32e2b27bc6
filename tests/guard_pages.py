"""Makes the cpu target put every tensor against an unreadable page, so that a stray access is a crash.

Each intermediate and output gets a block of its own, full of NaN, through the context's allocator.
"""

import contextlib
import ctypes
import mmap
import os
from unittest import mock

import numpy as np

from graphkiln.runtime import native
from graphkiln.runtime.abi import Block, Context, Status
from graphkiln.schedule.liveness import Storage, plan_storage
from graphkiln.targets import cpu
from graphkiln.targets.cpu.program import driver, frame, weights

SIDES = ("start", "end")

_PAGE = mmap.PAGESIZE
_POISON = 0xFF
_FENCE = np.frombuffer(b"no entry" * (_PAGE // 8), np.uint8)  # marks the pages between weights
_MAX_BYTES = 1 << 33
_WORDS = ctypes.POINTER(ctypes.c_int64)
_RESERVE = ctypes.CFUNCTYPE(ctypes.c_int64, _WORDS, _WORDS, ctypes.c_int64, ctypes.c_int64)


def no_cache():
    """For code from a compiler that a test has changed, which the cache's key knows nothing of."""
    return mock.patch.dict(os.environ, GRAPHKILN_CACHE=os.devnull)


@contextlib.contextmanager
def guard_pages(side):
    """The unreadable page touches this side of each tensor, in programs that are compiled meanwhile."""
    with (
        no_cache(),
        mock.patch.object(driver, "plan_storage", _unshared_storage),
        mock.patch.object(driver, "Frame", type("Frame", (_SpacedFrame,), {"side": side})),
        mock.patch.object(cpu, "gather_weights", _weights_with_fences),
        mock.patch.object(cpu, "spool_weights", return_value=None),
        mock.patch.object(native, "_Bound", type("Bound", (_GuardedBound,), {"side": side})),
    ):
        yield


def _whole_pages(size):
    return -(-size // _PAGE) * _PAGE


def _forbid(page):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(_PAGE), 0) == 0


def _guarded_bytes(size, side):
    memory = np.frombuffer(mmap.mmap(-1, _whole_pages(size) + 2 * _PAGE, mmap.MAP_PRIVATE), np.uint8)
    _forbid(memory)
    _forbid(memory[-_PAGE:])
    inside = memory[_PAGE:-_PAGE]
    inside[:] = _POISON
    return inside[:size] if side == "start" else inside[len(inside) - size :]


def _guarded_copy(array, side):
    copy = _guarded_bytes(array.nbytes, side).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _unshared_storage(schedule):
    storage = plan_storage(schedule)
    buffers = [*(x for slot in storage.planned + storage.growing for x in slot), *schedule.outputs]
    return Storage([], [[buffer] for buffer in dict.fromkeys(buffers)], storage.private)


class _SpacedFrame(frame.Frame):
    def place(self, buffer):
        used, count = self.weight_bytes, len(self.weight_offsets)
        super().place(buffer)
        if len(self.weight_offsets) > count:
            size, start = buffer.contents.nbytes, used or _PAGE
            end = start + _whole_pages(size)
            self.weight_offsets[buffer] = start if self.side == "start" else end - size
            self.weight_bytes = end + _PAGE
        return super().place(buffer)


def _weights_with_fences(offsets, size):
    block = weights.gather_weights(offsets, size)
    for buffer, offset in offsets:
        for fence in (offset // _PAGE * _PAGE - _PAGE, _whole_pages(offset + buffer.contents.nbytes)):
            block[fence : fence + _PAGE] = _FENCE
    return block


class _GuardedBound(native._Bound):
    def __init__(self, artifact, *arguments):
        super().__init__(artifact, *arguments)
        self._weights = _guarded_copy(artifact.weights, "start")
        for page in self._weights[: len(self._weights) // _PAGE * _PAGE].reshape(-1, _PAGE):
            if np.array_equal(page, _FENCE):
                _forbid(page)
        self._reserve = _allocator(self.side)
        self._words[Context.WEIGHTS] = self._weights.ctypes.data
        self._words[Context.RESERVE] = ctypes.cast(self._reserve, ctypes.c_void_p).value
        self.attempt = lambda inputs: None  # so that every run's inputs are copied

    def run(self, inputs, out=None):
        return super().run({name: _guarded_copy(x, self.side) for name, x in inputs.items()}, out)


def _allocator(side):
    blocks = {}

    def reserve(context, block, size, keeps_contents):
        if not 0 <= size < _MAX_BYTES:
            context[Context.STATUS], context[Context.DETAILS] = Status.OUT_OF_MEMORY, size
            return Status.OUT_OF_MEMORY
        memory = _guarded_bytes(size, side)
        old = blocks.pop(block[Block.ADDRESS], None)
        if keeps_contents and old is not None:
            memory[: len(old)] = old
        block[Block.ADDRESS], block[Block.CAPACITY] = memory.ctypes.data, size
        blocks[memory.ctypes.data] = memory
        return Status.OK

    return _RESERVE(reserve)
