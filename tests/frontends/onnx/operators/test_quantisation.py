import ml_dtypes
import numpy as np
import pytest

from graphkiln import ModelError
from tests.onnx_models import check_node, const, random, run_node


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def test_quantising_rounds_to_even_before_the_shift_and_saturates(target):
    x = np.float32([1, 3, -1, 1e30, -np.inf])
    check_node(target, "QuantizeLinear", [x, const(2.0), const(1, np.int8)], np.int8([1, 3, 1, 127, -128]))


@pytest.mark.parametrize(("shape", "attributes"), [((5,), {"axis": -1}), ((3, 3), {"block_size": 2})])
def test_a_scale_for_each_channel_or_block(target, shape, attributes):
    parameters = [abs(random(*shape)) / 20, codes(*shape)]
    check_node(target, "QuantizeLinear", [random(3, 5), *parameters], dynamic=True, **attributes)
    check_node(target, "DequantizeLinear", [codes(3, 5), *parameters], dynamic=True, **attributes)


@pytest.mark.parametrize(("saturate", "large"), [(1, 448), (0, np.nan)])
def test_float8_saturates_if_asked(target, saturate, large):
    expected = np.array([0.5, large], ml_dtypes.float8_e4m3fn)
    inputs = [np.float32([1, 1e6]), const(2.0)]
    check_node(target, "QuantizeLinear", inputs, expected, output_dtype=17, saturate=saturate)


@pytest.mark.parametrize("x", [random(3, 5), abs(random(4)), np.zeros(3, np.float32)])
def test_dynamic_quantisation(target, x):
    check_node(target, "DynamicQuantizeLinear", [x], outputs=3, dynamic=True)


@pytest.mark.parametrize(("a_zeros", "b_zeros"), [((), None), (None, (5,)), ((3,), (5,))])
def test_integer_products_are_exact(target, a_zeros, b_zeros):
    a, b = codes(3, 700), codes(700, 5, dtype=np.int8)
    a_zero = None if a_zeros is None else codes(*a_zeros)
    b_zero = None if b_zeros is None else codes(*b_zeros, dtype=np.int8)
    left = np.int32(a) - (0 if a_zero is None else a_zero.reshape(-1, 1))
    expected = left @ (np.int32(b) - (0 if b_zero is None else b_zero))
    check_node(target, "MatMulInteger", [a, const(b), a_zero, b_zero], expected, dynamic=True)


def test_quantised_matmul(target):
    a, b = [codes(2, 3, 9), const(0.02), codes()], [const(codes(9, 4)), abs(random(4)) / 100, codes(4)]
    check_node(target, "QLinearMatMul", [*a, *b, const(0.1), const(101, np.uint8)])


def test_an_empty_quantised_sum_is_the_zero_point(target):
    a, b = [codes(2, 0), const(0.5), codes()], [const(codes(0, 5)), const(0.5), codes()]
    check_node(
        target, "QLinearMatMul", [*a, *b, const(0.5), const(7, np.uint8)], np.full((2, 5), 7, np.uint8)
    )


def test_integer_convolution_pads_with_the_zero_point(target):
    inputs = [codes(1, 4, 5, 5), const(codes(6, 2, 3, 3)), np.uint8(77), const(9, np.uint8)]
    check_node(target, "ConvInteger", inputs, pads=[1, 2, 0, 1], group=2, dynamic=True)


def test_quantised_convolution(target):
    x = [codes(1, 2, 6, 5), const(0.02), const(130, np.uint8)]
    weights = [const(codes(3, 2, 3, 3)), const(abs(random(3)) / 100), const(120, np.uint8)]
    bias = const(random(3, dtype=np.int32) * 500)
    check_node(target, "QLinearConv", [*x, *weights, const(0.1), const(101, np.uint8), bias], pads=[1] * 4)


def test_quantising_to_a_wide_type_is_refused():
    with pytest.raises(ModelError, match="cannot quantise to int32"):
        run_node("ref", "QuantizeLinear", [[3e9], const(1.0), const(0, np.int32)])
