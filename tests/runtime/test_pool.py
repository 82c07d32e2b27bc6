"""Callers share the workers, whatever the others do meanwhile."""

import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime import pool as pools
from graphkiln.runtime.abi import DESK_COUNT, Context, Job
from tests.onnx_models import model, node, parse, random, tensor
from tests.processes import ENDLESS, PATIENT_SECONDS, interrupt, passes_in_a_fork

WORD = ctypes.c_int64
KERNEL = ctypes.CFUNCTYPE(WORD, *[WORD] * 6)


@pytest.fixture(scope="module")
def programs():
    """With kernels that use scratch, and with jobs inside the tasks of another."""
    nodes = [
        node("MatMul", "x w", "a"),
        node("Softmax", "a", "b"),
        node("GRU", "b wx wh", "y", hidden_size=64, direction="bidirectional"),
    ]
    constants = {"w": random(64, 64), "wx": random(2, 192, 64), "wh": random(2, 192, 64) / 8}
    proto = model(nodes, {"x": tensor(np.float32, [3, "n", 64])}, ["y"], constants)
    return [graphkiln.compile(proto, threads=threads) for threads in (1, 2, 3, 7)]


class Caller:
    """Posts jobs whose kernel is `work(first, last, thread)`. A thread's scratch is just its number."""

    def __init__(self, threads):
        (self._pool,), self._threads = pools._pools, threads
        self._pool.provide(threads)
        self._context = (WORD * Context.FRAME)()
        self._context[Context.THREADS], self._context[Context.SCRATCH_BYTES] = threads, 1

    def run(self, work, units):
        kernel, job = KERNEL(lambda *given: work(*given[3:]) or 0), (WORD * Job.WORDS)()
        job[Job.KERNEL], job[Job.CONTEXT] = (
            ctypes.cast(kernel, ctypes.c_void_p).value,
            ctypes.addressof(self._context),
        )
        job[Job.THREADS], job[Job.UNITS], job[Job.GRAIN], job[Job.PATIENCE] = self._threads, units, 1, 1
        ctypes.CFUNCTYPE(WORD, *[WORD] * 3)(self._pool.exports["parallel"])(
            self._pool.address, ctypes.addressof(job), 0
        )


@pytest.mark.usefixtures("programs")
def test_a_second_caller_is_helped_while_the_first_still_has_its_job_open():
    has_begun, needs_help, is_helped = (threading.Event() for _ in range(3))
    helper = []

    def slow(first, last, thread):
        if thread == 0:
            has_begun.set()
            is_helped.wait(PATIENT_SECONDS)
        else:
            has_begun.wait(PATIENT_SECONDS)

    def needy(first, last, thread):
        if thread == 0:
            needs_help.set()
            is_helped.wait(PATIENT_SECONDS)
        else:
            needs_help.wait(PATIENT_SECONDS)  # or a quick worker would take the caller's unit too
            helper.append(thread)
            is_helped.set()

    with ThreadPoolExecutor(1) as other:
        other.submit(Caller(2).run, slow, 2)
        assert has_begun.wait(PATIENT_SECONDS)
        Caller(2).run(needy, 2)
        is_helped.set()
    assert helper == [1]


@pytest.mark.usefixtures("programs")
def test_each_unit_is_done_once_and_no_two_threads_have_the_same_scratch():
    def call(threads):
        caller, busy, faults = Caller(threads), set(), []
        for units in list(range(threads, 40)) * 2:
            done = []

            def work(first, last, thread, done=done):
                faults.extend([thread] * (thread in busy or thread >= threads))
                busy.add(thread)
                time.sleep(0)
                done.extend(range(first, last))
                busy.discard(thread)

            caller.run(work, units)
            assert sorted(done) == list(range(units)) and not busy
        return faults

    counts = [2, 3, 7] * (DESK_COUNT // 2)
    with ThreadPoolExecutor(len(counts)) as callers:
        assert not any(callers.map(call, counts))


@pytest.mark.usefixtures("programs")
def test_a_job_inside_another_stays_on_its_thread():
    caller, inner = Caller(3), []
    caller.run(
        lambda first, last, _: [caller.run(lambda *x: inner.append(x), 9) for _ in range(first, last)] and 0,
        6,
    )
    assert inner == [(0, 9, 0)] * 6


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_callers_get_the_same_bits_amid_forks_interruptions_and_released_memory(programs):
    feeds = [{"x": random(3, rows, 64)} for rows in (1, 9, 70, 300)]
    expected, stop = [programs[0].run(x)["y"] for x in feeds], threading.Event()
    endless = graphkiln.compile(parse(ENDLESS), threads=3)

    def is_right(turn):
        program, case = programs[1 + turn % 3], turn % len(feeds)
        return np.array_equal(program.run(feeds[case])["y"], expected[case])

    def serve(turn):
        while is_right(turn := turn + 1):
            if stop.is_set():
                return True
            if turn % 7 == 0:
                programs[1 + turn % 3].release_memory()
            time.sleep(0.005)
        return False

    with ThreadPoolExecutor(DESK_COUNT + 3) as callers:
        servers = [callers.submit(serve, turn) for turn in range(DESK_COUNT + 3)]
        try:
            for _ in range(4):
                assert passes_in_a_fork(lambda: all(map(is_right, range(12))))
                interrupt(endless, {"x": np.ones(50_000, np.float32)})
        finally:
            stop.set()
    assert all(server.result() for server in servers)
