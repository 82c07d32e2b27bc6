"""Optional inputs that only a run shows to be empty."""

import numpy as np
import pytest

import graphkiln
from tests.onnx_models import (
    assert_same,
    node_model,
    onnxruntime_outputs,
    onnxruntime_session,
    random,
    run_node,
)

X = random(1, 2, 4, 4)
NO_FLOATS, NO_INTEGERS = np.zeros(0, np.float32), np.zeros(0, np.int64)
SIZES, SCALES = np.array([1, 2, 5, 5]), np.float32([1, 1, 2, 2])
ONE = np.array([1])


@pytest.mark.parametrize(
    ("operator", "runs"),
    [
        ("ReduceSum", [[X, NO_INTEGERS], [X, ONE]]),
        ("Squeeze", [[X, NO_INTEGERS], [X, ONE - 1]]),
    ],
)
def test_as_onnxruntime_runs_them(target, operator, runs):
    proto, feeds = node_model(operator, runs[0], dynamic=True)
    program, session = graphkiln.compile(proto, target=target), onnxruntime_session(proto)
    for arrays in runs:
        feeds = dict(zip(feeds, arrays, strict=True))
        assert_same(list(program.run(feeds).values()), session.run(None, feeds))


@pytest.mark.parametrize(
    ("operator", "required", "options"),
    [
        ("Conv", [X, random(3, 2, 1, 1)], {"kernel_shape": [1, 1]}),
        ("Gemm", [X[0, 0], X[0, 1]], {}),
        ("Clip", [X], {}),
        ("Pad", [X, np.ones(8, np.int64)], {}),
        ("LayerNormalization", [X, random(4)], {}),
    ],
)
def test_an_empty_input_is_one_left_out(operator, required, options):
    actual = run_node("ref", operator, [*required, NO_FLOATS], dynamic=True, **options)
    assert_same(actual, run_node("ref", operator, required, **options))


def test_either_the_scales_or_the_sizes_of_a_resize_may_be_empty(target):
    proto, feeds = node_model("Resize", [X, NO_FLOATS, SCALES, SIZES], dynamic=True)
    program = graphkiln.compile(proto, target=target)
    for scales, sizes in (NO_FLOATS, SIZES), (SCALES, NO_INTEGERS):
        given = [X, None, *(x if x.size else None for x in (scales, sizes))]
        actual = program.run(feeds | {"x2": scales, "x3": sizes})
        assert_same(list(actual.values()), onnxruntime_outputs(*node_model("Resize", given)))


def test_a_split_with_no_sizes_is_even(target):
    actual = run_node(target, "Split", [X, NO_INTEGERS], axis=2, outputs=2, dynamic=True)
    assert_same(actual, np.split(X, 2, 2))
