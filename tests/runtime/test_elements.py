"""An input is converted without changing a value, or else refused."""

import ml_dtypes
import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.inputs import conform
from graphkiln.signature import Spec
from tests.onnx_models import parse

LONG = 2**53 + 1


def conformed(value, dtype):
    return conform({"x": Spec(np.dtype(dtype).name, None)}, {"x": value})["x"]


@pytest.mark.parametrize(
    ("value", "dtype", "culprit"),
    [
        (np.array([1, LONG]), np.float64, LONG),
        (np.array([-LONG], ">i8"), np.complex128, -LONG),
        (np.int64(2**63 - 1), np.float64, 2**63 - 1),
        (np.array([2**64 - 1], np.uint64), np.float64, 2**64 - 1),
        (np.array([16, 17], np.int8), ml_dtypes.float8_e4m3fn, 17),
        (np.array([255], np.uint8), ml_dtypes.float8_e5m2, 255),
        (LONG, np.float64, LONG),
        ([70000], np.float16, 70000),
        ([1e39], np.float32, r"1e\+39"),
        ([2**63], np.int64, 2**63),
        ([2.0**63], np.int64, r"9.2233\d+e\+18"),
        ([-1], np.uint64, -1),
        ([2], np.bool_, 2),
    ],
)
def test_a_value_that_would_change_is_refused(value, dtype, culprit):
    with pytest.raises(graphkiln.InputError, match=rf"'x' .* holds {culprit}, which"):
        conformed(value, dtype)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.array([2**53, 2**60, -(2**63)]), np.float64),
        (np.array([-16, 0, 20], np.int8), ml_dtypes.float8_e4m3fn),
        (np.zeros((0, 2), np.int64), np.float64),
        ([0.1, 2.0**24 + 1, 2**30, 1e30, np.inf], np.float32),
        ([0.1, 2**60], np.float64),
        ([[0.5, 1_700_000_001]], np.float32),  # a row of features, with a time in it
        ([2**24 + 1], np.float32),
        ([1.0, LONG], np.int64),
        ([2**64 - 1, 1], np.uint64),
        ([LONG], np.uint64),
        (0.1, ml_dtypes.bfloat16),
        (3, np.float16),
        ([1, 0.0], np.bool_),
        ([], np.int32),
    ],
)
def test_integers_that_fit_are_kept_and_plain_numbers_are_rounded_to_floats(value, dtype):
    actual = conformed(value, dtype)
    assert (actual.dtype, actual.tolist()) == (dtype, np.array(value, dtype).tolist())


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_vast_view_is_refused_by_name(target, dtype):
    program = graphkiln.compile(parse("(float[n, m] x) => (float[n, m] y) { y = Neg(x) }"), target)
    with pytest.raises(graphkiln.InputError, match="out of memory: input 'x'"):
        program.run({"x": np.broadcast_to(dtype(1), (2**30, 2**30))})
    with pytest.raises(graphkiln.InputError, match="has shape"):
        program.run({"x": np.broadcast_to(dtype(1), (2**60,))})
    assert program.run({"x": np.broadcast_to(dtype(1), (1, 2))})["y"].tolist() == [[-1, -1]]
