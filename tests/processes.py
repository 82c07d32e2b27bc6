"""Forks, signals and fresh processes, in ways that depend neither on timing nor on earlier tests."""

import ctypes
import multiprocessing
import os
import queue
import signal
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

from graphkiln.runtime.stopping import checking

PATIENT_SECONDS = 120  # only a fault makes a test wait so long

ENDLESS = """(float[n] x) => (float[n] y) {
    y = Loop("", "", x) <body = body (int64 i, bool go, float[n] a) => (bool on, float[n] b) {
        on = Identity(go)
        b = Cos(a)
    }>
}"""

_PR_SET_THP_DISABLE = 41


def passes_in_a_fork(check):
    if (child := os.fork()) == 0:
        try:
            signal.alarm(PATIENT_SECONDS)
            os._exit(0 if check() else 1)
        except BaseException:  # the child must not go on into pytest
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def interrupt(program, inputs):
    """Another thread sends Ctrl-C once a compiled loop is under way, which must end the run."""
    polls = queue.SimpleQueue()  # its `put` runs no Python, which would handle the signal for the loop
    sender = threading.Thread(target=lambda: polls.get() and os.kill(os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    sender.start()
    try:
        with pytest.raises(KeyboardInterrupt), checking(partial(polls.put, True)):
            program.run(inputs)
    finally:
        polls.put(False)
        sender.join()
        signal.signal(signal.SIGINT, previous)


def in_a_fresh_process(function, *arguments):
    """For readings of a whole Linux process, which the threads and the heap of other tests would disturb."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_refuse_huge_pages) as process:
        return process.submit(function, *arguments).result()


def _refuse_huge_pages():
    """Linux gathers small pages into huge ones whenever it likes, which adds to the resident memory."""
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (_PR_SET_THP_DISABLE, 1, 0, 0, 0)))
