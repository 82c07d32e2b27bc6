import ctypes
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime import numpy_layout
from graphkiln.runtime.abi import Array, Binding
from tests.onnx_models import assert_same, const, graph, model, node, node_model, parse, random, tensor
from tests.processes import ENDLESS, interrupt, passes_in_a_fork


def network():
    nodes = [
        node("Conv", "x w1", "a", pads=[1] * 4),
        node("InstanceNormalization", "a scale scale", "b"),
        node("Reshape", "b rows", "c"),
        node("Transpose", "c", "d", perm=[0, 2, 1]),
        node("MatMul", "d c", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights d", "e"),
        node("MatMul", "e w2", "y"),
        node("ReduceSum", "y", "total"),
    ]
    constants = {"w1": random(32, 32, 3, 3), "w2": random(32, 200), "scale": random(32), "rows": [0, 32, -1]}
    return model(nodes, {"x": tensor(np.float32, ["n", 32, "h", "w"])}, ["y", "total"], constants)


@pytest.fixture(scope="module")
def serialised():
    return network().SerializeToString()


def same_bits(a, b):
    return all(a[name].tobytes() == b[name].tobytes() for name in a)


def test_any_number_of_threads_gives_the_same_bits(serialised):
    feeds = {"x": random(2, 32, 23, 30)}
    first, *others = (
        graphkiln.compile(serialised, threads=threads).run(feeds) for threads in (1, 2, 3, 7, 64)
    )
    assert all(same_bits(first, other) for other in others)


def test_concurrent_callers_get_the_same_bits_as_one(serialised):
    program = graphkiln.compile(serialised, threads=2)
    feeds = [{"x": random(1 + n % 2, 32, 5 + n, 9)} for n in range(12)]
    expected = [program.run(feed) for feed in feeds]
    with ThreadPoolExecutor(8) as callers:
        assert all(map(same_bits, callers.map(program.run, feeds * 10), expected * 10))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_gets_a_pool_of_its_own(serialised):
    program, feeds = graphkiln.compile(serialised, threads=3), {"x": random(1, 32, 20, 20)}
    expected = program.run(feeds)
    assert passes_in_a_fork(lambda: same_bits(program.run(feeds), expected))


def short_loops(depth):
    """Nested, so that they take for ever, though none has many trips."""
    inner = node("Neg", f"a{depth}", f"b{depth}")
    for level in range(depth, 0, -1):
        taken = {f"i{level}": tensor("q", []), f"go{level}": tensor(bool, []), f"a{level}": tensor("f", [])}
        body = graph([inner], taken, [f"go{level}", f"b{level}"])
        inner = node("Loop", ["trips", "", f"a{level - 1}"], f"b{level - 1}", body=body)
    return model([node("Identity", "x", "a0"), inner], {"x": tensor("f", [])}, ["b0"], {"trips": 50})


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
@pytest.mark.parametrize(
    ("proto", "shape"), [(parse(ENDLESS), [1]), (short_loops(7), [])], ids=["one", "nested"]
)
def test_a_run_releases_the_gil_and_an_endless_loop_can_be_interrupted(proto, shape):
    interrupt(graphkiln.compile(proto), {"x": np.ones(shape, np.float32)})


def test_outputs_are_fresh_and_no_reference_leaks():
    proto, feeds = node_model("Identity", [random(4)])
    program, x = graphkiln.compile(proto), feeds["x0"]
    first = program.run(feeds)["y0"]
    gc.collect()  # garbage holds the dtype too, and might be collected in the loop
    before = sys.getrefcount(x), sys.getrefcount(x.dtype)
    for _ in range(100):
        assert not np.shares_memory(program.run(feeds)["y0"], first)
    assert (sys.getrefcount(x), sys.getrefcount(x.dtype)) == before
    del program
    gc.collect()
    assert first.flags.owndata
    assert_same(first, x)


@pytest.mark.parametrize(
    "disguise",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x.astype(">i8"),
        lambda x: x.astype(np.int32),
        lambda x: x.astype(np.longlong),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.int64, offset=1).reshape(x.shape),
        np.ma.array,
    ],
)
def test_any_array_like_is_taken(target, disguise):
    x = random(3, 5, dtype=np.int64)
    program = graphkiln.compile(node_model("Neg", [x])[0], target)
    assert_same(program.run({"x0": disguise(x)})["y0"], -x)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"missing input 'ids'.*int64\[n, 2\]"),
        ({"ids": [[0, 1]], "idz": 0}, "unknown input 'idz'"),
        ({"ids": [0, 1]}, r"'ids' must be int64\[n, 2\], but has shape \[2\]"),
        ({"ids": np.zeros((1, 3), np.int64)}, r"'ids' must be int64\[n, 2\], but has shape \[1, 3\]"),
        ({"ids": np.zeros((1, 2))}, "'ids' .* float64"),
        ({"ids": [[0.5, 1]]}, "'ids' .* 0.5"),
        ({"ids": [[0, 1], [2]]}, "'ids' must be"),
        ({"ids": [[0, 1], [10, 3]]}, r"'look \{up\}'.*index 10 is out of range .* size 10"),
        ({"ids": [[-11, 1]]}, r"index -11 is out of range.*'ids': int64\[n, 2\] with shape \[1, 2\]"),
        ([[0, 1]], "dict"),
    ],
)
def test_a_bad_input_is_named_and_the_program_goes_on_working(target, feeds, message):
    table, nodes = random(10, 20), [node("Gather", "table ids", "y", name="look {up}")]
    program = graphkiln.compile(
        model(nodes, {"ids": tensor(np.int64, ["n", 2])}, ["y"], {"table": table}), target
    )
    with pytest.raises(graphkiln.GraphkilnError, match=message):
        program.run(feeds)
    assert_same(program.run({"ids": [[9, -10]]})["y"], table[[[9, 0]]])


def count_executions(code):
    """Gives a list that grows each time that the code computes."""
    words, executions = code._bound._words, []
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)
    run = prototype(words[Binding.RUN])
    code.counting_run = prototype(lambda *arguments: executions.append(1) or run(*arguments))
    words[Binding.RUN] = ctypes.cast(code.counting_run, ctypes.c_void_p).value
    return executions


@pytest.mark.parametrize("form", [np.array, list])
def test_a_run_that_fails_executes_once(form):
    program = graphkiln.compile(
        parse("(float[n] x, int64[k] i) => (float[k] y) { y = Gather(x, i) }"), threads=1
    )
    executions = count_executions(program._usual)
    with pytest.raises(graphkiln.InputError, match=r"index 7 is out of range.*'x': float32"):
        program.run({"x": random(3), "i": form([7])})
    assert len(executions) == 1


@pytest.mark.parametrize(
    ("field", "place"), [("DATA", 3), ("RANK", 0), ("SHAPE", 3), ("DTYPE", 4), ("FLAGS", 1)]
)
def test_a_numpy_whose_arrays_have_changed_is_refused(monkeypatch, serialised, field, place):
    monkeypatch.setattr(numpy_layout, "Array", SimpleNamespace(**{**Array.__members__, field: place}))
    numpy_layout.array_constructor.cache_clear()
    with pytest.raises(graphkiln.GraphkilnError, match=r"NumPy \d.* does not lay out its arrays"):
        graphkiln.compile(serialised)


@pytest.mark.parametrize("sizes", [[2**23, 2**23], [2**40, 2**40], [2**62, 4]])
def test_a_request_too_large_for_memory_is_an_error(sizes):
    program = graphkiln.compile(node_model("Expand", [const([1.0]), np.array([1, 1])])[0])
    with pytest.raises(graphkiln.GraphkilnError, match="out of memory"):
        program.run({"x1": sizes})
    assert program.run({"x1": [2, 3]})["y0"].shape == (2, 3)


@pytest.mark.parametrize("runs", [0, 1.5, "2"])
def test_a_profile_needs_a_number_of_runs(runs):
    proto, feeds = node_model("Neg", [random(4)])
    with pytest.raises(graphkiln.GraphkilnError, match="at least one run"):
        graphkiln.compile(proto).profile(feeds, runs)


def test_a_profile_names_nodes_and_counts_operations():
    nodes = [node("MatMul", "x w", "h", name="dense"), node("Relu", "h", "y", name="gate")]
    x = random(30, 40)
    profile = graphkiln.compile(model(nodes, {"x": x}, ["y"], {"w": random(40, 50)})).profile({"x": x})
    (kernel,) = profile.kernels
    assert kernel.nodes == ("MatMul 'dense'", "Relu 'gate'")
    assert (kernel.operations, kernel.bytes > x.nbytes) == (2 * 30 * 40 * 50, True)
    assert 0 < kernel.seconds <= profile.seconds
    assert "MatMul 'dense'" in str(profile)
