"""What a long-lived process with threads and forks needs."""

import gc
import logging
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln.targets import cpu
from tests.onnx_models import assert_same, model, node, parse, random, tensor
from tests.processes import ENDLESS, PATIENT_SECONDS, in_a_fresh_process, passes_in_a_fork

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

EXITS_WHILE_RUNNING = """
import sys, threading
import numpy as np
import graphkiln
from graphkiln.runtime.stopping import checking

def serve(program, x, has_begun):
    with checking(has_begun.set):
        while True:
            program.run({"x": x})
            has_begun.set()

for path, shape in zip(sys.argv[1:], [(100_000,), (500, 64)]):
    arguments = graphkiln.load(path, threads=2), np.ones(shape, np.float32), threading.Event()
    threading.Thread(target=serve, args=arguments, daemon=True).start()
    arguments[-1].wait()
del arguments
"""


@pytest.fixture(scope="module")
def layers():
    """It has an arena, a size that depends on data, and work for the pool."""
    nodes = [
        node("MatMul", "x w", "a"),
        node("Softmax", "a", "b"),
        node("Greater", "b limit", "c"),
        node("NonZero", "c", "y"),
    ]
    proto = model(nodes, {"x": tensor(np.float32, ["n", 64])}, ["y"], {"w": random(64, 64), "limit": 0.5})
    return graphkiln.compile(proto, threads=2)


ANY_AXES = "(float[n, 6] x, int64[1] axes) => (float[a, b] y) { y = ReduceSum(x, axes) }"


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory_around_a_huge_input(program):
    assert program.run({"n": 4})["y"] == 6
    program.release_memory()  # or the run could reuse what compiling has freed
    before = resident_megabytes()
    program.run({"n": 16e6})
    held = resident_megabytes()
    program.release_memory()
    released = resident_megabytes()
    assert program.run({"n": 5})["y"] == 10
    return held - before, released - before


@pytest.mark.parametrize("ending", ["y = Identity(s)", "t = Cast<to = 8>(s) y = Cast<to = 1>(t)"])
def test_memory_for_one_huge_input_can_be_released(ending):
    start = "r = Range(zero, n, one) c = CumSum(r, axis) s = ReduceMax<keepdims = 0>(c)"
    constants = "<float zero = {0}, float one = {1}, int64 axis = {0}>"
    program = graphkiln.compile(parse(f"(float n) => (float y) {constants} {{ {start} {ending} }}"))
    held, released = in_a_fresh_process(memory_around_a_huge_input, program)
    assert held > 50 and released < 10


def test_a_process_exits_cleanly_with_runs_in_flight(layers, tmp_path):
    graphkiln.compile(parse(ENDLESS)).save(tmp_path / "endless.kiln")
    layers.save(tmp_path / "layers.kiln")
    command = [sys.executable, "-c", EXITS_WHILE_RUNNING, tmp_path / "endless.kiln", tmp_path / "layers.kiln"]
    finished = subprocess.run(command, capture_output=True, timeout=PATIENT_SECONDS)
    assert (finished.returncode, finished.stderr) == (0, b"")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_that_is_forked_during_a_run_can_run(layers):
    feeds, stop = {"x": random(2000, 64)}, threading.Event()
    expected = layers.run(feeds)["y"]

    def serve():
        while not stop.is_set():
            layers.run(feeds)

    server = threading.Thread(target=serve)
    server.start()
    try:
        for _ in range(10):
            assert passes_in_a_fork(lambda: np.array_equal(layers.run(feeds)["y"], expected))
    finally:
        stop.set()
        server.join()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_that_is_forked_while_a_variant_compiles_can_compile(monkeypatch):
    program, x = graphkiln.compile(parse(ANY_AXES)), random(3, 6)
    build, lock, has_begun = cpu.build_artifact, threading.Lock(), threading.Event()

    def slowly(*arguments):
        with lock:  # as llvmlite holds one
            has_begun.set()
            time.sleep(0.2)
            return build(*arguments)

    monkeypatch.setattr(cpu, "build_artifact", slowly)
    with ThreadPoolExecutor(1) as server:
        run = server.submit(program.run, {"x": x, "axes": [0]})
        assert has_begun.wait(PATIENT_SECONDS)
        assert passes_in_a_fork(lambda: program.run({"x": x, "axes": [1]})["y"].shape == (3, 1))
    assert run.result()["y"].shape == (1, 6)


def test_eight_threads_on_several_programs_get_the_same_bits_as_one(layers):
    stacks = """(float[n, 64] x) => (float[n, 64] y, float[3, n, 64] all) <int64 trips = {3}> {
        y, all = Loop(trips, "", x) <body = body (int64 i, bool go, float[n, 64] a)
                                            => (bool on, float[n, 64] b, float[n, 64] c) {
            on = Identity(go)
            b = Softmax<axis = 0>(a)
            c = Exp(b)
        }>
    }"""
    total = "(float[n, 64] x) => (float[1, 1] y) { y = ReduceSum(x) }"
    programs = [layers, *(graphkiln.compile(parse(text), threads=3) for text in (stacks, total))]
    requests = [(program, random(rows, 64)) for rows in (900, 1, 0, 77, 3000, 8) for program in programs]

    def bits(request):
        program, x = request
        return [y.tobytes() for y in program.run({"x": x}).values()]

    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(bits, requests * 10)) == list(map(bits, requests)) * 10


def test_callers_who_need_the_same_variant_compile_it_once(caplog):
    caplog.set_level(logging.INFO, "graphkiln")
    program, x = graphkiln.compile(parse(ANY_AXES)), random(3, 6)
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(lambda axis: program.run({"x": x, "axes": [axis]})["y"], [0, 1] * 4))
    assert_same(results, [x.sum(axis, keepdims=True) for axis in (0, 1)] * 4)
    assert sum("compiling a variant" in line for line in caplog.messages) == 2


def activity():
    """Each other thread's state, and how often it has given up its core."""
    others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
    lines = (Path(f"/proc/self/task/{thread}/status").read_text().splitlines() for thread in sorted(others))
    return [line for status in lines for line in status if "State" in line or "ctxt_switches" in line]


def workers_go_to_sleep(program):
    program.run({"x": random(2000, 64)})
    for _ in range(200):
        before = activity()
        time.sleep(0.3)
        if before and activity() == before and not any("running" in line for line in before):
            return True
    return False


def test_the_workers_of_an_idle_program_go_to_sleep_and_stay_so(layers):
    assert in_a_fresh_process(workers_go_to_sleep, layers)


def growth_over_many_runs(program):
    x = random(400, 64)
    program.run({"x": x})
    before = resident_megabytes()
    for run in range(100_000):
        program.run({"x": x[: run // 50 % 400 if run % 50 == 0 else 1]})
        if run % 100 == 0:
            with pytest.raises(graphkiln.GraphkilnError):
                program.run({"x": x[0]})
    return resident_megabytes() - before


def test_memory_is_flat_over_many_runs_shapes_and_errors(layers):
    assert in_a_fresh_process(growth_over_many_runs, layers) < 2


def memory_and_files_after_loads(path):
    feeds, readings = {"x": random(1000, 64)}, []
    for count in (20, 200):
        for _ in range(count):
            graphkiln.load(path, threads=1).run(feeds)
        readings.append((resident_megabytes(), len(os.listdir("/proc/self/fd"))))
    return readings


def test_a_dropped_program_gives_its_memory_back(layers, tmp_path):
    layers.save(path := tmp_path / "layers.kiln")
    (memory, files), (later_memory, later_files) = in_a_fresh_process(memory_and_files_after_loads, path)
    assert later_memory - memory < 4
    assert later_files == files


def test_an_output_too_large_for_memory_is_an_error(target):
    text = """(float[n, 1] x) => (float[n, 1000000000000] y) <int64[2] shape = {1, 1000000000000}> {
        y = Expand(x, shape)
    }"""
    program = graphkiln.compile(parse(text), target)
    with pytest.raises(graphkiln.GraphkilnError, match="out of memory"):
        program.run({"x": random(200, 1)})
    assert_same(program.run({"x": random(0, 1)})["y"], np.empty((0, 10**12), np.float32))
