"""What Windows needs done its own way. Only `system` imports this, and only there."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from typing import Any

import numpy as np

assert sys.platform == "win32"

import _winapi  # noqa: E402
import msvcrt  # noqa: E402

_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20
_FILE_SHARE_READ_WRITE_AND_DELETE = 7

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.VirtualAlloc.restype = ctypes.c_void_p


class _Pages:
    """An array made from this owns the memory."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        self._free, self._arguments = _kernel.VirtualFree, (ctypes.c_void_p(address), None, _MEM_RELEASE)

    def __del__(self) -> None:
        self._free(*self._arguments)


def executable_copy(code: bytes) -> np.ndarray[Any, Any]:
    """A view that `mmap` made cannot become code, so the memory comes from `VirtualAlloc`."""
    size, process = ctypes.c_size_t(len(code)), ctypes.c_void_p(_winapi.GetCurrentProcess())
    if not (address := _kernel.VirtualAlloc(None, size, _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)):
        raise MemoryError
    # The garbage collector cannot see into an array, so the code outlasts every finaliser that may call it.
    memory, start = np.asarray(_Pages(address, len(code))), ctypes.c_void_p(address)
    ctypes.memmove(start, code, len(code))
    if not _kernel.VirtualProtect(start, size, _PAGE_EXECUTE_READ, ctypes.byref(ctypes.c_ulong())):
        raise ctypes.WinError(ctypes.get_last_error())
    _kernel.FlushInstructionCache(process, start, size)
    return memory


def open_to_map(path: str) -> int:
    """Unlike `open`, it lets the file be renamed and deleted meanwhile."""
    access = _winapi.GENERIC_READ, _FILE_SHARE_READ_WRITE_AND_DELETE
    handle = _kernel.CreateFileW(path, *map(ctypes.c_ulong, access), None, _winapi.OPEN_EXISTING, 0, None)
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def replace(new: str, old: str) -> None:
    """A mapped file cannot be replaced, but it can be moved aside, to vanish when its last user closes it."""
    try:
        os.replace(new, old)
    except PermissionError:
        if not os.access(old, os.W_OK):  # it is marked read-only, or else it is not the cause
            raise
        os.rename(old, aside := f"{new}.old.partial")
        try:
            os.replace(new, old)
        except BaseException:
            os.rename(aside, old)
            raise
        with suppress(OSError):
            os.close(os.open(aside, os.O_RDONLY | os.O_TEMPORARY))
