import tracemalloc

import numpy as np
import pytest

import graphkiln
from graphkiln import InputError
from tests.onnx_models import parse

STEP = "(float[n] x, float[n] h) => (float[n] y, float[n] next) { next = Add(x, h) y = Neg(next) }"
ONES = np.ones(3, np.float32)


def test_out_receives_the_results(target):
    y = np.empty(3, np.float32)
    results = graphkiln.compile(parse(STEP), target).run({"x": ONES, "h": ONES}, out={"y": y})
    assert list(results) == ["y", "next"]
    assert results["y"] is y
    assert (y.tolist(), results["next"].tolist()) == ([-2] * 3, [2] * 3)


def test_out_receives_a_result_whose_size_depends_on_the_data(target):
    program = graphkiln.compile(parse("(float[n] x) => (int64[1, k] y) { y = NonZero(x) }"), target)
    y = np.empty((1, 2), np.int64)
    program.run({"x": [1, 0, 1]}, out={"y": y})
    assert y.tolist() == [[0, 2]]


def test_neither_dlpack_nor_out_copies():
    class Foreign:
        def __dlpack__(self, **options):
            return x.__dlpack__(**options)

    x, y, state = np.ones((3, 100_000), np.float32)
    program = graphkiln.compile(parse(STEP))
    tracemalloc.start()
    program.run({"x": Foreign(), "h": x}, out={"y": y, "next": state})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert (y == -2).all()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"y": np.empty(2, np.float32)}, r"shape \[2\] for 'y', which is \[3\]"),
        ({"y": np.empty((3, 1), np.float32)}, r"shape \[3, 1\]"),
        ({"y": np.empty(3, np.float64)}, "float32"),
        ({"y": np.empty(6, np.float32)[::2]}, "contiguous"),
        ({"y": np.frombuffer(bytes(12), np.float32)}, "writable"),
        ({"y": ONES}, "overlaps input 'x'"),
        (dict.fromkeys(["y", "next"], np.empty(3, np.float32)), "overlaps output 'y'"),
        ({"z": ONES}, "names 'z'"),
        ([ONES], "dict"),
    ],
)
def test_an_unsuitable_out_is_refused(out, message):
    with pytest.raises(InputError, match=message):
        graphkiln.compile(parse(STEP).SerializeToString()).run({"x": ONES, "h": ONES}, out=out)


def test_feedback_carries_state_until_it_is_reset(target):
    program = graphkiln.compile(parse(STEP), target)
    step = program.with_feedback({"h": "next"})
    calls = [{"x": [1], "h": [0]}, {"x": [2]}, {"x": [4]}, {"x": [1], "h": [0]}]
    assert [step(inputs)["y"].item() for inputs in calls] == [-1, -3, -7, -1]
    with pytest.raises(InputError, match="'next' is not in"):
        program.with_feedback({"next": "h"})
