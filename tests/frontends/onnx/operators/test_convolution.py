import numpy as np
import pytest

from graphkiln.errors import InputError, ModelError
from tests.onnx_models import check_node, const, random, run_node


@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ((2, 4, 9), (6, 2, 3), {"group": 2, "dilations": [2], "pads": [3, 0]}),
        ((1, 3, 7, 8), (4, 3, 3, 2), {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
        ((1, 3, 6, 7), (3, 1, 2, 3), {"group": 3, "strides": [2, 1], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 4, 5, 4), (3, 2, 2, 3, 1), {"auto_pad": "VALID"}),
    ],
)
def test_conv(target, x, weights, attributes):
    inputs = [random(*x), const(random(*weights)), const(random(weights[0]))]
    check_node(target, "Conv", inputs, dynamic=True, **attributes)


@pytest.mark.parametrize(("operator", "dtype"), [("Conv", np.float32), ("ConvInteger", np.uint8)])
def test_negative_padding_crops(target, operator, dtype):
    x, weights = random(2, 3, 6, dtype=dtype), const(random(8, 3, 2, dtype=dtype))
    expected = run_node("ref", operator, [x[..., 2:], weights], pads=[0, 2])
    check_node(target, operator, [x, weights], expected, pads=[-2, 2], dynamic=True)


def test_a_kernel_may_be_known_only_to_the_run(target):
    check_node(target, "Conv", [random(1, 4, 5, 5), random(2, 2, 2, 3), random(2)], group=2, dynamic=True)


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]},
        {"strides": [2, 2], "dilations": [2, 1], "group": 2},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [3, 2], "output_shape": [13, 10]},
    ],
)
def test_conv_transpose(target, attributes):
    bias = const(random(3 * attributes.get("group", 1)))
    inputs = [random(2, 4, 4, 5), const(random(4, 3, 3, 3)), bias]
    check_node(target, "ConvTranspose", inputs, dynamic=True, **attributes)


@pytest.mark.parametrize(
    ("weights", "attributes"),
    [
        ((4, 9, 3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
        ((4, 1, 5, 3), {"strides": [2, 2], "pads": [3, 0, 2, 1]}),
        ((4, 1, 3, 3), {"strides": [2, 2], "group": 4}),
        ((4, 2, 1, 2), {"strides": [2, 3]}),
        ((4, 2, 3, 2), {"dilations": [2, 3]}),
        ((4, 1, 4, 3), {"strides": [3, 4], "dilations": [2, 6]}),
        ((4, 8, 5), {"strides": [3], "dilations": [2], "pads": [7, 1]}),
    ],
)
def test_conv_transpose_keeps_nan_and_infinity_within_the_kernel(target, weights, attributes):
    x = random(2, 4, *(6, 7)[: len(weights) - 2])
    x[0, 1].flat[x[0, 1].size // 2], x[1, 2].flat[3] = np.nan, np.inf
    check_node(target, "ConvTranspose", [x, const(random(*weights))], dynamic=True, **attributes)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"strides": [1]}, "strides"),
        ({"strides": [0, 1]}, "positive"),
        ({"group": 0}, "group"),
        ({"group": 3}, "groups"),
        ({"kernel_shape": [2, 2]}, "kernel_shape"),
        ({"auto_pad": "SAME"}, "auto_pad"),
        ({"padding": [1, 1]}, "padding"),
    ],
)
def test_bad_attributes_are_named(attributes, cause):
    with pytest.raises(ModelError, match=cause):
        run_node("ref", "Conv", [random(1, 2, 5, 5), random(4, 2, 3, 3)], **attributes)


@pytest.mark.parametrize(("shape", "cause"), [((1, 3, 9), "channels"), ((1, 2, 1), "negative")])
def test_an_input_that_does_not_suit_the_weights_stops_the_run(target, shape, cause):
    with pytest.raises(InputError, match=cause):
        run_node(target, "Conv", [np.ones(shape, np.float32), const(random(4, 2, 5))], dynamic=True)
