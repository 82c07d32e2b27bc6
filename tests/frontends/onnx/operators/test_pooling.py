import numpy as np
import pytest

from graphkiln.errors import InputError, ModelError
from tests.onnx_models import check_node, const, random, run_node

X = random(2, 3, 8, 7)
OVERHANGING = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 1, 1, 0], "ceil_mode": 1}
WINDOWS = [
    OVERHANGING,
    {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 2, 0, 1]},
    {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_average_pool(target, window, count_include_pad):
    check_node(target, "AveragePool", [X], count_include_pad=count_include_pad, dynamic=True, **window)


@pytest.mark.parametrize(("window", "storage_order"), list(zip(WINDOWS, [0, 1, 0], strict=True)))
def test_max_pool_gives_the_index_of_the_first_maximum(target, window, storage_order):
    check_node(target, "MaxPool", [X.round()], outputs=2, storage_order=storage_order, dynamic=True, **window)


def test_a_float16_average_does_not_overflow(target):
    x = np.full((1, 1, 4), 60000, np.float16)
    check_node(target, "AveragePool", [x], x[..., :1], kernel_shape=[4])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_window_far_larger_than_the_map_pools_all_of_it(target, dynamic):
    options = {"kernel_shape": [1280] * 2, "strides": [1280] * 2, "ceil_mode": 1, "dynamic": dynamic}
    check_node(target, "AveragePool", [X], X.mean((2, 3), keepdims=True), count_include_pad=1, **options)


def test_a_vast_window_still_slides_over_a_larger_map(target):
    check_node(target, "MaxPool", [random(1, 1, 5001)], kernel_shape=[5000], dynamic=True)


def test_taps_that_never_meet_the_input_cost_nothing(target):
    window = {"kernel_shape": [10**7, 2], "strides": [10**7, 2], "ceil_mode": 1}
    expected = run_node("ref", "MaxPool", [X], outputs=2, **window | {"kernel_shape": [8, 2]})
    check_node(target, "MaxPool", [X], expected, outputs=2, **window)


def test_a_vast_window_over_padding_is_refused():
    with pytest.raises(ModelError, match="over the limit"):
        run_node("ref", "MaxPool", [X], kernel_shape=[10**6] * 2, auto_pad="SAME_UPPER")


@pytest.mark.parametrize("p", [2, 3])
def test_lp_pool(target, p):
    check_node(target, "LpPool", [X], p=p, **OVERHANGING)


@pytest.mark.parametrize("operator", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(target, operator):
    check_node(target, operator, [X], dynamic=True)


def test_max_unpool_puts_maxima_back(target):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled = run_node("ref", "MaxPool", [X], outputs=2, **window)
    expected = np.where(np.isin(X, pooled[0]), X, 0)
    program = check_node(target, "MaxUnpool", [*pooled, np.int64(X.shape)], expected, **window)
    with pytest.raises(InputError, match="out of range"):
        program.run({"x0": pooled[0], "x1": pooled[1] + X.size, "x2": X.shape})


def test_columns_are_summed_into_an_image(target):
    inputs = [random(2, 12, 18), np.int64([5, 6]), const([2, 3])]
    check_node(target, "Col2Im", inputs, pads=[1, 1, 1, 1], strides=[2, 1], dilations=[2, 1], dynamic=True)
