"""What running native code needs from the operating system."""

from __future__ import annotations

import ctypes
import importlib
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy

NUMPY_CORE = importlib.import_module("numpy._core._multiarray_umath")


@cache
def _libraries() -> list[ctypes.CDLL]:
    names: dict[str, list[str | None]] = {"win32": ["ucrtbase", "kernel32"], "linux": [None, "libm.so.6"]}
    return [*map(ctypes.CDLL, names.get(sys.platform, [None])), ctypes.pythonapi]


def address_of(name: str) -> int:
    """A function of the C library or of Python."""
    function = next(getattr(library, name) for library in _libraries() if hasattr(library, name))
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def yield_function() -> int:
    return address_of("SwitchToThread" if sys.platform == "win32" else "sched_yield")


def huge_page_function() -> int:
    return address_of("madvise") if sys.platform == "linux" else 0


def recycle_large_allocations() -> None:
    """Spare each run the page faults of fresh outputs.

    glibc gives large blocks back to the system at once, until it has seen a still larger one freed.
    """
    numpy.empty(30 << 20, numpy.uint8)


def executable_copy(code: bytes) -> tuple[mmap.mmap, int]:
    """The code in memory that can run and cannot be written, and its address."""
    if sys.platform == "win32":
        memory = mmap.mmap(-1, len(code))
    else:
        memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
    memory.write(code)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    start, size = ctypes.c_void_p(address), ctypes.c_size_t(len(code))
    if sys.platform == "win32":
        page_execute_read = 0x20
        refused = not _libraries()[1].VirtualProtect(
            start, size, page_execute_read, ctypes.byref(ctypes.c_ulong())
        )
    else:
        refused = _libraries()[0].mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC)
    if refused:
        raise PermissionError("the system does not let this process run generated code")
    if sys.platform == "darwin":  # Linux and Windows flush the instruction cache when a page becomes code
        _libraries()[0].sys_icache_invalidate(start, size)
    return memory, address


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Waits until no other process holds the file; one that dies lets go of it. Windows does not wait."""
    with open(path, "ab") as file:
        if sys.platform == "win32":
            yield
            return
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it held by any child forked meanwhile
