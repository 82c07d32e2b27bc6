"""What running native code needs from the operating system."""

from __future__ import annotations

import ctypes
import errno
import importlib
import mmap
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any

import numpy

from graphkiln.errors import GraphkilnError

if sys.platform == "win32":
    from graphkiln.runtime import windows

NUMPY_CORE = importlib.import_module("numpy._core._multiarray_umath")
_LOCK_POLL_SECONDS = 0.02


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


def return_free_memory() -> None:
    """glibc keeps what has been freed in the midst of its heap, until it is asked."""
    if sys.platform == "linux" and hasattr(library := _libraries()[0], "malloc_trim"):
        library.malloc_trim(ctypes.c_size_t(0))


def executable_copy(code: bytes) -> numpy.ndarray[Any, Any]:
    """The code in memory that can run and cannot be written, for as long as the array lives."""
    try:
        if sys.platform == "win32":
            return windows.executable_copy(code)
        return numpy.frombuffer(_protected_copy(code) or _mapped_copy(code), numpy.uint8)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise
        raise GraphkilnError(
            f"the system does not let this process run generated code ({error.strerror}); "
            'allow it executable memory, or use target="ref", which is much slower'
        ) from None


def _protected_copy(code: bytes) -> mmap.mmap | None:
    """None where writable memory may never become code, as under systemd's MemoryDenyWriteExecute."""
    memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
    memory.write(code)
    start, size = ctypes.byref(ctypes.c_char.from_buffer(memory)), ctypes.c_size_t(len(code))
    if _libraries()[0].mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
        return None
    if sys.platform == "darwin":  # Linux flushes the instruction cache when a page becomes code
        _libraries()[0].sys_icache_invalidate(start, size)
    return memory


def _mapped_copy(code: bytes) -> mmap.mmap:
    """From a file with no name: one in memory if that is allowed, or else a temporary one."""

    def mapped(file: IO[bytes]) -> mmap.mmap:
        file.write(code)
        file.flush()
        return mmap.mmap(file.fileno(), len(code), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)

    if hasattr(os, "memfd_create"):
        with suppress(OSError), open(os.memfd_create("graphkiln"), "w+b") as file:
            return mapped(file)
    import tempfile  # slow to import

    with tempfile.TemporaryFile() as file:
        return mapped(file)


@contextmanager
def file_lock(path: str, seconds: float) -> Iterator[None]:
    """Raises `TimeoutError` if another process holds it for so long.

    `filelock` suits only Windows: it stalls while a fork waits, and a fork waits for a compilation.
    """
    if sys.platform == "win32":
        from filelock import FileLock

        with FileLock(path, seconds):
            yield
        return
    import fcntl

    deadline = time.monotonic() + seconds
    with open(path, "ab") as file:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise TimeoutError(path)
            time.sleep(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child that was forked meanwhile keeps the file open


def open_to_map(path: str) -> IO[bytes]:
    """For reading a file that `replace` may replace while it is mapped."""
    if sys.platform == "win32":
        return open(windows.open_to_map(path), "rb")
    return open(path, "rb")


def replace(new: str, old: str) -> None:
    """Renames `new` over `old`. Programs that have mapped `old` go on using it."""
    if sys.platform == "win32":
        return windows.replace(new, old)
    return os.replace(new, old)
