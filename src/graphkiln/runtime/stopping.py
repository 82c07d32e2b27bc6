"""Lets a caller end a compiled loop from outside, as a signal's handler can on the main thread."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graphkiln.runtime.abi import STOP_CHECK

_thread_dict_address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))


@contextmanager
def checking(check: Callable[[], object]) -> Iterator[None]:
    """Loops that this thread runs call `check` now and then. What it raises ends the run."""
    own = ctypes.cast(_thread_dict_address(), ctypes.py_object).value
    outer, own[STOP_CHECK] = own.get(STOP_CHECK), check
    try:
        yield
    finally:
        if outer:
            own[STOP_CHECK] = outer
        else:
            del own[STOP_CHECK]
