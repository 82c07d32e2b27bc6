import numpy as np
import pytest

from graphkiln.errors import ModelError
from tests.onnx_models import check, check_node, const, parse, random, run_node

X = random(2, 6, 3, 4)
SCALE, BIAS, MEAN = (const(random(6, seed=seed)) for seed in range(3))
VARIANCE = const(abs(random(6, seed=3)))


@pytest.mark.parametrize("training", [0, 1])
def test_batch_normalization(target, training):
    inputs = [X, SCALE, BIAS, MEAN, VARIANCE]
    check_node(
        target, "BatchNormalization", inputs, outputs=1 + 2 * training, training_mode=training, dynamic=True
    )


def test_old_batch_normalization_may_have_statistics_for_each_position(target):
    parameters = [abs(random(6, 3, 4, seed=seed)) for seed in range(4)]
    check_node(target, "BatchNormalization", [X, *parameters], spatial=0, opset=7, atol=1e-4)


def test_instance_normalization(target):
    check_node(target, "InstanceNormalization", [X, SCALE, BIAS], epsilon=0.1, dynamic=True)


@pytest.mark.parametrize(("opset", "scales"), [(18, 3), (21, 6)])
def test_group_normalization_scales_groups_or_channels(target, opset, scales):
    scale, bias, grouped = random(scales, 1), random(scales, 1, seed=1), X.reshape(2, 3, -1)
    normal = (grouped - grouped.mean(2, keepdims=True)) / np.sqrt(grouped.var(2, keepdims=True) + 1e-5)
    expected = (normal.reshape(2, scales, -1) * scale + bias).reshape(X.shape)
    inputs = [X, const(scale[:, 0]), const(bias[:, 0])]
    check_node(target, "GroupNormalization", inputs, expected, num_groups=3, opset=opset, dynamic=True)


def test_groups_must_divide_the_channels():
    with pytest.raises(ModelError, match="6 channels do not divide into 4 groups"):
        run_node("ref", "GroupNormalization", [X, SCALE, BIAS], num_groups=4)


def test_layer_normalization_gives_its_statistics(target):
    inputs = [X, const(random(3, 4)), const(random(3, 4, seed=1))]
    check_node(target, "LayerNormalization", inputs, outputs=3, axis=2, dynamic=True)


@pytest.mark.parametrize(
    ("operator", "opset"), [("RMSNormalization", 23), ("SimplifiedLayerNormalization", 17)]
)
def test_rms_normalization(target, operator, opset):
    check_node(target, operator, [X, const(random(4))], opset=opset, dynamic=True)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("MeanVarianceNormalization", {}),
        ("LpNormalization", {"p": 1, "axis": 1}),
        ("LRN", {"size": 3, "alpha": 0.5, "beta": 0.6, "bias": 2.0}),
    ],
)
def test_other_normalizations(target, operator, attributes):
    check_node(target, operator, [X], dynamic=True, **attributes)


def test_an_even_neighbourhood_of_channels_reaches_further_up(target):
    x = np.float32([[1, 2, 3]])
    check_node(target, "LRN", [x], x / np.float32([5, 13, 9]), size=2, alpha=2.0, beta=1.0, bias=0.0)


def test_a_zero_vector_has_a_direction_of_zero(target):
    check_node(target, "LpNormalization", [np.float32([[0, 0], [3, 4]])], np.float32([[0, 0], [0.6, 0.8]]))


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_the_softmax_family_once_flattened_trailing_axes(target, operator, opset):
    check_node(target, operator, [X], axis=1, opset=opset, dynamic=True)


def test_log_softmax_keeps_a_tiny_distance_from_certainty(target):
    check_node(target, "LogSoftmax", [np.float32([0, -30])], np.float32([-np.exp(-30), -30]), atol=0)


@pytest.mark.parametrize(("shift", "first"), [("ReduceMax", np.exp(-30)), ("ReduceMin", 30)])
def test_a_spelled_out_log_softmax_is_as_accurate(target, shift, first):
    proto = parse(
        f"""(float[n, 2] x) => (float[n, 1] y) {{
            shift = {shift}<axes = [1]>(x)
            shifted = Sub(x, shift)
            powers = Exp(shifted)
            total = ReduceSum<axes = [1]>(powers)
            y = Log(total)
        }}""",
        opset=11,
    )
    x = np.float32([[0, -30], [5, 5], [np.nan, 0], [-np.inf, -np.inf]])
    check(target, proto, {"x": x}, np.float32([[first], [np.log(2)], [np.nan], [np.nan]]), atol=0)


def test_blank_outputs_do_not_ask_for_training_mode(target):
    x, ones, zeros = random(2, 3, 4), np.ones(3, np.float32), np.zeros(3, np.float32)
    inputs, outputs = [x, ones, zeros, ones, 4 * ones], ["y", "", "", "", ""]
    check_node(target, "BatchNormalization", inputs, (x - 1) / 2, opset=9, outputs=outputs)


def test_a_scale_for_each_group_may_have_an_open_size(target):
    inputs = [random(2, 4, 3), random(2), random(2, seed=1)]
    check_node(target, "GroupNormalization", inputs, opset=18, num_groups=2, dynamic=True)


def test_local_response_with_a_negative_base(target):
    x = random(1, 3, 2, 2)
    check_node(target, "LRN", [x], x / (x * x / 100 - 2), size=1, alpha=0.01, bias=-2.0, beta=1.0)
