"""The process's one thread pool. Its threads are the system's own, and never run Python.

gevent and eventlet replace `_thread`'s threads and plain locks with greenlets, so neither is used here.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import time

from graphkiln.runtime import system
from graphkiln.runtime.abi import CACHE_LINE_WORDS, MAX_THREADS, Pool, Seat
from graphkiln.runtime.image import Image, LoadedImage

_SPIN_SECONDS = 0.0005  # bridges the gap between a caller's runs, and then frees the core
_WORDS = Pool.SEATS + MAX_THREADS * Seat.WORDS
_ALIGNMENT = 2 * 8 * CACHE_LINE_WORDS  # CPUs fetch cache lines in pairs
_START_THREAD = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_NEW_SEMAPHORE = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))

_pools: list[ThreadPool] = []


class ThreadPool:
    def __init__(self, support: Image) -> None:
        self._code = LoadedImage(support)
        self.exports = self._code.exports
        self._memory = ctypes.create_string_buffer(8 * _WORDS + _ALIGNMENT)
        start = ctypes.addressof(self._memory)
        self.address = start + -start % _ALIGNMENT
        self._words = (ctypes.c_int64 * _WORDS).from_address(self.address)
        self._reset()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # workers outlive the interpreter's shutdown
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def provide(self, threads: int) -> None:
        """Make sure that a job can have this many threads, its caller included."""
        with self._lock:
            while (seat := self._words[Pool.WORKERS] + 1) < threads:
                start = Pool.SEATS + seat * Seat.WORDS
                self._words[start + Seat.POOL], self._words[start + Seat.NUMBER] = self.address, seat
                self._words[start + Seat.SEMAPHORE] = _NEW_SEMAPHORE()
                self._words[Pool.WORKERS] = seat
                # If the system has no more threads, the others take the empty seat's share.
                _START_THREAD(self.exports["take_seat"], self.address + 8 * start)

    def _reset(self) -> None:
        """A forked child has no workers, and no job is running in it."""
        ctypes.memset(self.address, 0, _WORDS * 8)
        self._lock = _thread.RLock()
        self._words[Pool.SLEEP] = system.address_of("PyThread_acquire_lock")
        self._words[Pool.WAKE] = system.address_of("PyThread_release_lock")
        self._words[Pool.YIELD] = system.yield_function()
        self._words[Pool.SPINS] = self._spins_that_fit()

    def _spins_that_fit(self, sample: int = 2000) -> int:
        """A pause takes from 1 to 140 cycles, depending on the CPU."""
        spin = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(self.exports["spin"])
        spin(self.address, 1)
        start = time.perf_counter()
        spin(self.address, sample)
        return max(sample, int(sample * _SPIN_SECONDS / (time.perf_counter() - start)))


def process_pool(support: Image) -> ThreadPool:
    if not _pools:
        system.recycle_large_allocations()
        _pools.append(ThreadPool(support))
    return _pools[0]
