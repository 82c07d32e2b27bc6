"""The native function that starts a kernel, on one thread or on several."""

from __future__ import annotations

from enum import IntEnum, auto

from graphkiln.runtime.abi import Context, Job
from graphkiln.targets.cpu.emit import Function
from graphkiln.targets.cpu.kernels.writer import ARGUMENT_WORDS, table_argument
from graphkiln.targets.cpu.program.frame import SCRATCH

_CYCLES_PER_THREAD = 6000  # less than this does not repay moving data to another core
_CYCLES_PER_CLAIM = 2000  # a claim is an atomic addition, which must stay a small share of this
_LOOKS_PER_THREAD = 3  # at other threads' shares, for each `_CYCLES_PER_THREAD`; each is a cache miss


class Header(IntEnum):
    """The arguments that come before a kernel's own in its table."""

    UNITS = 0
    CYCLES = auto()
    NUMBER = auto()
    OPERATIONS = auto()
    BYTES = auto()
    ARGUMENTS = auto()


def launch(f: Function) -> None:
    """It does nothing after an error, so that a run of kernels needs no tests between them."""
    context, frame, header, kernel = (f.pointer_parameter() for _ in range(4))
    units = table_argument(frame, header, Header.UNITS)
    with f.if_(context[Context.STATUS].ne(0) | (units <= 0)):
        f.return_()
    is_profiled, started = context[Context.PROFILE].ne(0), f.variable(0)
    with f.if_(is_profiled, rare=True):
        started.value = f.clock()

    table, scratch = header + Header.ARGUMENTS * ARGUMENT_WORDS, frame.pointer(SCRATCH)
    cycles = table_argument(frame, header, Header.CYCLES).at_least(1).at_most(1 << 30)
    worthwhile = units.at_most(1 << 30) * cycles // _CYCLES_PER_THREAD
    threads = worthwhile.at_most(context[Context.THREADS]).at_most(units)
    for alone in f.either(threads <= 1):
        if alone:
            f.call(kernel, context, frame, table, 0, units, scratch)
            continue
        job = f.stack(Job.WORDS)
        job[Job.KERNEL], job[Job.CONTEXT] = kernel.address, context.address
        job[Job.FRAME], job[Job.TABLE] = frame.address, table.address
        job[Job.THREADS], job[Job.UNITS] = threads, units
        job[Job.GRAIN] = (_CYCLES_PER_CLAIM // cycles).at_least(1)
        job[Job.PATIENCE] = _LOOKS_PER_THREAD * worthwhile // threads
        f.call(context.pointer(Context.PARALLEL), context.pointer(Context.POOL), job, scratch)

    with f.if_(is_profiled, rare=True):
        counters = context.pointer(Context.PROFILE) + 3 * table_argument(frame, header, Header.NUMBER)
        counters.update_atomic("add", f.clock() - started.value)
        (counters + 1).update_atomic("add", table_argument(frame, header, Header.OPERATIONS))
        (counters + 2).update_atomic("add", table_argument(frame, header, Header.BYTES))
