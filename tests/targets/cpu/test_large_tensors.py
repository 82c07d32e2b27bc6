"""Tensors past 2^31 elements, whose positions do not fit 32 bits.

Each input is zeros but for a few marks, and so takes no memory: the system backs it with one page.
"""

import os
import sys

import numpy as np
import pytest

from tests.onnx_models import assert_same, const, run_node

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 6 * 2**30,
    reason="needs Linux, and room for an output of 2 GiB",
)

COLUMNS = 2**12
ROWS = 2**31 // COLUMNS + 3
SIZE = ROWS * COLUMNS
PLACES, MARKS = np.array([5, 2**31 - 1, 2**31, SIZE - 2]), np.uint8([1, 2, 3, 4])
MARKED_ROWS, MARKED_COLUMNS = np.divmod(PLACES, COLUMNS)


@pytest.fixture(scope="module")
def flat():
    x = np.zeros(SIZE, np.uint8)
    x[PLACES] = MARKS
    return x


@pytest.fixture(params=[True, False], ids=["open sizes", "fixed sizes"])
def run(request):
    return lambda operator, *inputs, **more: run_node("cpu", operator, inputs, dynamic=request.param, **more)[
        0
    ]


def assert_marked(array, places):
    assert_same(array[places], MARKS)
    assert np.count_nonzero(array) == len(MARKS)


def test_reductions(run, flat):
    matrix = flat.reshape(ROWS, COLUMNS)
    assert run("ReduceMax", flat) == 4
    assert_marked(run("ReduceMax", matrix, const([1]), keepdims=0), MARKED_ROWS)
    assert_marked(run("ReduceMax", matrix, const([0]), keepdims=0), MARKED_COLUMNS)


def test_the_position_of_the_largest(run, flat):
    assert run("ArgMax", flat) == PLACES[-1]


def test_lookups(run, flat):
    assert_same(run("Gather", flat, PLACES), MARKS)
    assert_same(run("Gather", flat, PLACES - SIZE), MARKS)
    rows = run("Gather", flat.reshape(ROWS, COLUMNS), MARKED_ROWS.astype(np.int32))
    assert_marked(rows, (np.arange(4), MARKED_COLUMNS))


def test_the_rows_of_a_product(run, flat):
    sums = run("MatMulInteger", flat.reshape(ROWS, COLUMNS), const(np.ones((COLUMNS, 1), np.int8)))
    assert_marked(sums.astype(np.uint8), (MARKED_ROWS, 0))


def test_large_outputs(run, flat):
    assert_marked(run("Max", flat, flat), PLACES)
    assert_marked(run("Concat", flat[: 2**31 + 1], flat[2**31 + 1 :], axis=0), PLACES)
    assert_marked(run("Transpose", flat.reshape(ROWS, COLUMNS)), (MARKED_COLUMNS, MARKED_ROWS))
