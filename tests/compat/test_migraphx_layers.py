"""Layers built by hand with MIGraphX's attributes, against ONNX Runtime and NumPy."""

import numpy as np
import pytest

from graphkiln import ModelError
from graphkiln.compat.migraphx import create_argument, fill_argument, generate_argument, op, program, shape
from tests.compat.test_migraphx import built
from tests.onnx_models import assert_same, node_model, onnxruntime_outputs, random

IMAGE = random(2, 4, 7, 6)
Mode = op.pooling_mode


def applied(operator, *arrays, target="ref"):
    return built(lambda main, *xs: [main.add_instruction(operator, xs)], *arrays, target=target)


@pytest.mark.parametrize(
    ("attributes", "in_onnx"),
    [
        ({}, {}),
        ({"padding": [1, 2], "stride": [2, 1]}, {"pads": [1, 2, 1, 2], "strides": [2, 1]}),
        ({"padding": [0, 1, 2, 0], "dilation": [2, 1]}, {"pads": [0, 1, 2, 0], "dilations": [2, 1]}),
        ({"padding_mode": 1, "group": 2}, {"auto_pad": "SAME_LOWER", "group": 2}),
        ({"padding_mode": 2}, {"auto_pad": "SAME_UPPER"}),
    ],
)
def test_convolution(attributes, in_onnx):
    weights = random(6, 4 // attributes.get("group", 1), 3, 2)
    expected = onnxruntime_outputs(*node_model("Conv", [IMAGE, weights], **in_onnx))
    assert_same(applied(op("convolution", **attributes), IMAGE, weights), expected)


@pytest.mark.parametrize(
    ("attributes", "operator", "in_onnx"),
    [
        ({"padding": [1, 1]}, "AveragePool", {"pads": [1] * 4}),
        (
            {"padding": [1, 0], "count_include_pad": True},
            "AveragePool",
            {"pads": [1, 0] * 2, "count_include_pad": 1},
        ),
        (
            {"mode": Mode.max, "stride": [3, 2], "ceil_mode": True},
            "MaxPool",
            {"strides": [3, 2], "ceil_mode": 1},
        ),
        ({"mode": Mode.max, "dilations": [2, 1]}, "MaxPool", {"dilations": [2, 1]}),
        ({"mode": Mode.lpnorm, "lp_order": 3}, "LpPool", {"p": 3}),
    ],
)
def test_pooling(attributes, operator, in_onnx):
    expected = onnxruntime_outputs(*node_model(operator, [IMAGE], kernel_shape=[3, 2], **in_onnx))
    assert_same(applied(op("pooling", lengths=[3, 2], **attributes), IMAGE), expected)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (op("pooling", mode=Mode.max, dyn_global=True), IMAGE.max((2, 3), keepdims=True)),
        (op("softmax"), softmax(IMAGE, 1)),
        (op("logsoftmax", axis=-1), np.log(softmax(IMAGE, 3))),
        *[
            (op(f"reduce_{name}", axes=[0, -1]), getattr(IMAGE, name)((0, 3), keepdims=True))
            for name in ("sum", "mean", "max", "min", "prod")
        ],
        (op("argmax", axis=2), IMAGE.argmax(2, keepdims=True)),
        (op("argmin"), IMAGE.argmin(0, keepdims=True)),
        (op("flatten", axis=2), IMAGE.reshape(8, 42)),
    ],
)
def test_operators_over_axes(operator, expected):
    assert_same(applied(operator, IMAGE), [expected])


@pytest.mark.parametrize(("name", "expected"), [("reduce_all", [1, 0, 0]), ("reduce_any", [1, 1, 0])])
def test_truths_keep_their_operands_type(name, expected):
    x = np.float32([[2, -1], [0, -3], [0, 0]])
    assert_same(applied(op(name, axes=[1]), x), [np.float32(expected)[:, None]])


def test_a_small_classifier(target):
    weights, bias = random(5, 4, 1, 1), random(5)

    def write(main, x):
        x = main.add_instruction(op("convolution"), [x, main.add_literal(weights)])
        spread = main.add_instruction(
            op("broadcast", axis=1, out_lens=[2, 5, 7, 6]), [main.add_literal(bias)]
        )
        x = main.add_instruction(op("add"), [x, spread])
        x = main.add_instruction(op("reduce_mean"), [x, main.add_literal(np.int64([2, 3]))])
        return [main.add_instruction(op("softmax"), [main.add_instruction(op("flatten"), [x])])]

    expected = softmax(IMAGE.mean((2, 3)) @ weights[:, :, 0, 0].T + bias, 1)
    assert_same(built(write, IMAGE, target=target), [expected])


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (op("pooling", mode=7), "no mode 7"),
        (op("pooling", padding_mode=3), "padding_mode is 0"),
        (op("reduce_sum"), "`axes`"),
        (op("broadcast", axis=1, out_lens=[2, 4, 7, 6]), "at axis 1"),
    ],
)
def test_wrong_attributes_are_named(operator, message):
    with pytest.raises(ModelError, match=message):
        applied(operator, IMAGE)


def test_a_shape_depends_only_on_the_instructions_that_lead_to_it():
    main = program().get_main_module()
    x = main.add_parameter("x", shape(lens=[2, 3]))
    main.add_instruction(op("softmax", axis=9), [x])
    turned = main.add_instruction(op("transpose", permutation=[1, 0]), [x])
    assert main.add_instruction(op("relu"), [turned]).shape().lens() == [3, 2]


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (op("squeeze"), IMAGE[0]),
        (op("squeeze", axes=[0]), IMAGE[0]),
        (op("unsqueeze", axes=[2]), IMAGE[:1, :, None]),
        (op("slice", axes=[3, 1], starts=[1, -3], ends=[99, -1]), IMAGE[:1, -3:-1, :, 1:]),
        (op("contiguous"), IMAGE[:1]),
    ],
)
def test_views_between_layers(operator, expected):
    assert_same(applied(operator, IMAGE[:1]), [expected])


def test_gather():
    assert_same(applied(op("gather", axis=1), IMAGE, np.int32([3, -4])), [IMAGE[:, [3, 0]]])


def test_an_attribute_of_the_wrong_kind_is_refused():
    with pytest.raises(ModelError, match="reduce_sum"):
        applied(op("reduce_sum", axes=1), IMAGE)


def test_an_argument_has_the_layout_of_its_shape():
    permuted = shape(lens=[2, 3, 4], permutation=[1, 2, 0])
    counting = create_argument(permuted, range(24))
    assert counting.tolist() == list(range(24))
    for made in counting, fill_argument(permuted, 1), generate_argument(permuted):
        assert made.get_shape() == permuted
