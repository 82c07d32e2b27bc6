import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import graphkiln
from graphkiln.diagnostics import health
from graphkiln.diagnostics.specimens import SPECIMENS
from graphkiln.errors import GraphkilnError, InputError
from tests.graphs import normal
from tests.onnx_models import parse
from tests.targets.gpu.harness import on_device, torch

from graphkiln.targets.gpu import device, executable, walker  # isort: skip (they import torch)

DOUBLING = parse("(float[n] x) => (float[n] y) { y = Add(x, x) }")
EXPANDING = parse("(float[1] x, int64[1] shape) => (float[n] y) { y = Expand(x, shape) }")
GROWING = parse("""(float[n] x, int64 trips) => (float[m] y) {
    y = Loop(trips, "", x) <body = step (int64 i, bool go, float[k] old) => (bool on, float[l] new) {
        on = Identity(go) new = Concat<axis = 0>(old, old) }> }""")
POSITIVE = parse("""(float[n] x) => (int64[1, m] y) {
    zero = Constant<value = float {0}>() above = Greater(x, zero) y = NonZero(above) }""")


def gpu(model):
    return graphkiln.compile(model, target="gpu")


def doubles(program, size, seed=0):
    x = normal(size, seed=seed)
    np.testing.assert_array_equal(program.run({"x": x})["y"], 2 * x)


def test_a_shape_is_launched_then_captured_then_replayed(cuda):
    program = gpu(DOUBLING)
    for seed, work in enumerate([{"launch"}, {"capture", "replay"}, {"replay"}]):
        doubles(program, 5, seed)
        assert cuda.work() == work


def test_graphs_are_dropped_when_the_arena_moves(cuda):
    program = gpu(DOUBLING)
    for size in (5, 5, 3000):
        doubles(program, size)
    cuda.work()
    doubles(program, 5, seed=1)
    assert cuda.work() == {"launch"}


def test_the_least_recent_graph_is_dropped(cuda, monkeypatch):
    monkeypatch.setattr(executable, "MAX_RECORDINGS", 2)
    program = gpu(DOUBLING)
    for size, is_kept in [(5, False), (4, False), (5, True), (3, False), (5, True), (4, False)]:
        doubles(program, size)
        assert ("replay" in cuda.work()) == is_kept


def test_a_growing_size_compiles_nothing_new(cuda):
    program = gpu(DOUBLING)
    for size in (1, 2, 16, 17, 2048):
        doubles(program, size)
    assert len(cuda.sources) == 1


def test_a_run_on_another_stream_waits_for_the_last(cuda):
    program = gpu(DOUBLING)
    doubles(program, 5)
    assert cuda.log[-2:] == ["launch on first", "first finishes"]
    cuda.current, cuda.log = cuda.named("second"), []
    doubles(program, 5)
    expected = ["second waits", "second holds memory", "capture", "replay on second", "second finishes"]
    assert list(dict.fromkeys(cuda.log)) == expected


def test_captures_share_one_stream_and_hold_off_the_collector(cuda):
    program, collects, launch = gpu(DOUBLING), set(), cuda.launch
    cuda.launch = lambda run: (collects.add((bool(cuda.capturing), gc.isenabled())), launch(run))
    for size in (5, 5, 4, 4):
        doubles(program, size)
    assert (cuda.log.count("capture"), cuda.streams_made) == (2, 1)
    assert collects == {(False, True), (True, False)} and gc.isenabled()


def test_released_memory_is_freed_and_the_program_runs_on(cuda, monkeypatch):
    blocks, allocate = [], device.Device.allocate

    def watched(self, size):
        block = allocate(self, size)
        blocks.append((size, weakref.ref(block.untyped_storage())))
        return block

    monkeypatch.setattr(device.Device, "allocate", watched)
    program, x = gpu(GROWING), normal(500)
    for _ in range(2):
        for _ in range(3):
            np.testing.assert_array_equal(program.run({"x": x, "trips": np.array(1)})["y"], np.tile(x, 2))
        assert max(size for size, block in blocks if block() is not None) >= x.nbytes
        program.release_memory()
        gc.collect()  # the interpreter leaves cycles
        assert max(size for size, block in blocks if block() is not None) < x.nbytes


def test_an_input_that_sets_sizes_picks_the_graph(cuda):
    program, x = gpu(EXPANDING), normal(1)
    for size, is_known in [(3, False), (2, False), (3, True)]:
        np.testing.assert_array_equal(program.run({"x": x, "shape": np.array([size])})["y"], x.repeat(size))
        assert ("replay" in cuda.work()) == is_known


def test_sizes_that_depend_on_data_are_never_replayed(cuda):
    program = gpu(POSITIVE)
    for x in (normal(9, seed=seed) for seed in range(4)):
        np.testing.assert_array_equal(program.run({"x": x})["y"], np.nonzero(x > 0))
        assert cuda.work() == {"launch"}


def test_a_loop_with_growing_state_is_replayed_once_its_memory_settles(cuda):
    program = gpu(GROWING)
    for x in (normal(40, seed=seed) for seed in range(6)):
        cuda.work()
        np.testing.assert_array_equal(program.run({"x": x, "trips": np.array(3)})["y"], np.tile(x, 8))
    assert cuda.work() == {"replay"}


def test_a_long_loop_is_not_recorded(cuda, monkeypatch):
    monkeypatch.setattr(walker, "MAX_RECORDED_LAUNCHES", 2)
    program = gpu(GROWING)
    for _ in range(3):
        program.run({"x": normal(1), "trips": np.array(3)})
        assert cuda.work() == {"launch"}


def test_running_inside_a_capture_is_refused(cuda):
    program, cuda.capturing = gpu(DOUBLING), object()
    with pytest.raises(GraphkilnError, match="inside another capture"):
        doubles(program, 5)


def test_device_tensors_give_fresh_device_tensors():
    program, x = gpu(DOUBLING), on_device(normal(10))[::2].requires_grad_()
    with torch.inference_mode():
        first = program.run({"x": x})["y"]
    second = program.run({"x": -x})["y"]
    assert first.device == x.device
    assert torch.equal(first, 2 * x)
    assert torch.equal(second, -2 * x)


def test_any_dlpack_tensor_is_taken():
    x = on_device(normal(4))
    foreign = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    assert torch.equal(gpu(DOUBLING).run({"x": foreign})["y"], 2 * x)


@pytest.mark.parametrize(("x", "message"), [(np.zeros(3), "is float64"), (normal(2, 2), r"shape \[2, 2\]")])
def test_a_wrong_device_tensor_is_refused(x, message):
    with pytest.raises(InputError, match=f"input 'x' .*{message}"):
        gpu(DOUBLING).run({"x": on_device(x)})


def test_device_tensors_can_call_for_a_variant():
    program = gpu(
        parse("(float[2, 3] x, int64[1] axes) => (float[n] y) { y = ReduceMax<keepdims = 0>(x, axes) }")
    )
    x = on_device(normal(2, 3))
    for axis in (0, 1):
        assert torch.equal(program.run({"x": x, "axes": on_device(np.array([axis]))})["y"], x.amax(axis))


def test_what_has_no_kernel_runs_on_the_host():
    program = gpu(
        parse("""(float[n] x) => (float[n] y) {
        t = Neg(x) text = Cast<to = 8>(t) back = Cast<to = 1>(text) y = Add(back, back) }""")
    )
    x = on_device(np.array([1, -2.5], np.float32))
    assert torch.equal(program.run({"x": x})["y"], -2 * x)
    assert program.fallbacks == ["Cast"]


def test_threads_share_a_program():
    program = gpu(DOUBLING)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: doubles(program, 3 + seed % 2, seed), range(12)))


def test_too_little_memory_is_an_error():
    program = gpu(EXPANDING)
    with pytest.raises(GraphkilnError, match="too little device memory"):
        program.run({"x": normal(1), "shape": np.array([1 << 47])})
    assert program.run({"x": normal(1), "shape": np.array([2])})["y"].shape == (2,)


@pytest.mark.parametrize(
    ("build", "message"), [(None, "built for the CPU only"), ("13.0", "no GPU .*no driver")]
)
def test_the_error_says_what_is_missing(build, message, monkeypatch):
    def current_device():
        raise RuntimeError("no driver")

    monkeypatch.setattr(device, "is_interpreting", lambda: False)
    monkeypatch.setattr(torch, "version", SimpleNamespace(cuda=build, hip=None))
    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    with pytest.raises(GraphkilnError, match=message):
        gpu(DOUBLING)


def run_without(module):
    script = f"""
import sys
sys.modules[{module!r}] = None
import graphkiln
print(graphkiln.compile(sys.stdin.buffer.read(), target="gpu").run({{"x": [2.0]}})["y"])
"""
    return subprocess.run(
        [sys.executable, "-c", script], input=DOUBLING.SerializeToString(), capture_output=True
    )


def test_it_runs_without_llvmlite():
    assert run_without("llvmlite").stdout.strip() == b"[4.]"


def test_without_triton_the_error_names_the_extra():
    assert (
        b"GraphkilnError: the gpu target needs `pip install 'graphkiln[gpu]'`" in run_without("triton").stderr
    )


def test_the_doctor_checks_the_gpu(large_gpu, cuda, monkeypatch):
    monkeypatch.setattr(health, "_RUNS", 1)
    facts, targets = health.survey()
    assert "gpu" in targets
    assert facts["GPU"].startswith("a stand-in, ") and "20 processors" in facts["GPU"]
    assert not {kind: problem for kind in SPECIMENS if (problem := health.problem_with(kind, "gpu"))}
    assert {"join_parts", "join_attention", "recurrence", "suppression"} <= {x.name for x in cuda.sources}
