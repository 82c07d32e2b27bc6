"""The builder's vocabulary, on sizes that it cannot see, against NumPy."""

import itertools

import numpy as np
import pytest

from graphkiln.errors import GuardFailed, InputError, ModelError
from graphkiln.ir import DType, Symbol, TensorType, check, run_graph
from graphkiln.ops import Builder, Pad, Sort
from graphkiln.ops.opaque import OpenTensor, interpret
from tests.onnx_models import assert_same, random


def evaluate(build, *arrays, late=False, example=True):
    g = Builder()
    types = [TensorType(DType.of(x.dtype), tuple(Symbol("n", late=late) for _ in x.shape)) for x in arrays]
    inputs = [g.input(type) for type in types]
    g.examples = dict(zip(inputs, arrays, strict=True)) if example else None
    graph = g.finish([build(g, *inputs)])
    check(graph)
    return run_graph(graph, arrays)[0]


@pytest.mark.parametrize(("divisor", "expected"), [(3, 2), (0, 0)])
def test_the_remainder_of_two_sizes_is_that_of_two_integers(divisor, expected):
    def remainder(g, x, y):
        return g.constant(x.shape) % g.constant(y.shape)

    assert evaluate(remainder, np.zeros(5), np.zeros(divisor)).tolist() == [expected]


@pytest.mark.parametrize("length", [0, 1, 5])
def test_slices_clamp_as_pythons_do(length):
    x, bounds = np.arange(length), [None, -5, -2, 0, 1, 9]
    for start, stop, step in itertools.product(bounds, bounds, [1, 2, -1, -3]):
        if step > 0 or start is None or start >= -length:  # else ONNX starts at 0, where Python takes nothing
            key = slice(start, stop, step)
            assert_same(evaluate(lambda g, x, key=key: x[key], x), x[key])


@pytest.mark.parametrize("key", [np.s_[-1], np.s_[..., 0], np.s_[None, :, 1:], np.s_[1, ..., None]])
def test_subscripts(key):
    x = random(2, 3, 4)
    assert_same(evaluate(lambda g, x: x[key], x), x[key])


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("shapes", [[(2, 3), (3,)], [(2, 1), (1, 3)], [(1,), (0,)], [(), (2,)]])
def test_broadcasting(shapes, late):
    a, b = (random(*shape) for shape in shapes)
    assert_same(evaluate(lambda g, a, b: a - b, a, b, late=late), a - b)


def test_sizes_are_guarded_to_be_equal_and_checked_to_broadcast():
    with pytest.raises(GuardFailed):
        evaluate(lambda g, a, b: a + b, random(1), random(3), example=False)
    with pytest.raises(InputError, match="2 and 3 do not broadcast"):
        evaluate(lambda g, a, b: a + b, random(2), random(3), example=False)


@pytest.mark.parametrize(
    "shapes", [[(3,), (3,)], [(3,), (2, 3, 4)], [(2, 1, 4, 3), (5, 3, 2)], [(2, 0), (0, 3)]]
)
def test_matmul(shapes):
    a, b = (random(*shape) for shape in shapes)
    assert_same(evaluate(lambda g, a, b: a @ b, a, b), a @ b)


def test_a_negative_pad_crops():
    assert evaluate(lambda g, x: g.pad(x, [2], [-1], 9), np.arange(3)).tolist() == [9, 9, 0, 1]


def test_integer_division_is_defined_everywhere():
    lowest = np.iinfo(np.int32).min
    a, b = np.array([[-7, 7, 5, lowest], [2, -2, 0, -1]], np.int32)
    assert evaluate(lambda g, a, b: a / b, a, b).tolist() == [-3, -3, 0, lowest]


def test_floats_become_integers_by_truncating_and_saturating():
    x = np.array([-1.9, np.nan, np.inf, -np.inf], np.float32)
    assert evaluate(lambda g, x: g.cast(x, DType.INT64), x).tolist() == [-1, 0, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize(("descending", "expected"), [(False, [3, 0, 2, 1]), (True, [1, 0, 2, 3])])
def test_sorting_is_stable_and_nan_is_largest(descending, expected):
    x = np.array([1, np.nan, 1, 0], np.float32)
    assert evaluate(lambda g, x: g.emit(Sort(0, x.shape[0], descending), x), x).tolist() == expected


def test_a_python_function_may_choose_only_its_open_sizes():
    def doubled(shape):
        return lambda g, x: interpret(g, lambda x: np.tile(x, 2), [x], OpenTensor(x.dtype, shape(x)))[0] + 1

    assert evaluate(doubled(lambda x: [None]), np.arange(2)).tolist() == [1, 2, 1, 2]
    with pytest.raises(ModelError, match=r"\[4\], not \[2\]"):
        evaluate(doubled(lambda x: x.shape), np.arange(2))


@pytest.mark.parametrize("before", [-5, -2, 0, 3])
@pytest.mark.parametrize("after", [-2, 0, 4])
def test_padding_by_amounts_that_are_data(before, after):
    def padded(g, x, amounts):
        ahead, behind = g.sizes_in(amounts)
        return g.pad(x, [ahead], [behind], 9)

    x = np.arange(4)
    expected = [x[i - before] if 0 <= i - before < 4 else 9 for i in range(before + 4 + after)]
    if before + 4 + after < 0:
        with pytest.raises(InputError, match="negative"):
            evaluate(padded, x, np.array([before, after]))
    else:
        assert evaluate(padded, x, np.array([before, after])).tolist() == expected


def test_padding_many_axes_by_data_keeps_their_product_short():
    g = Builder()
    x = g.input(TensorType(DType.FLOAT32, tuple(Symbol("n") for _ in range(8))))
    amounts = g.sizes_in(g.input(TensorType(DType.INT64, (16,))))
    padded = g.pad(x, amounts[:8], amounts[8:])
    assert isinstance(padded.producer.op, Pad)
    assert len(padded.tensor.size.terms) == 1
