import numpy as np
import pytest

from graphkiln.errors import ModelError
from tests.onnx_models import check_node, const, random, run_node

X = np.float32([-200, -3.5, -1, -0.25, 0, 0.25, 1, 3.5, 200])


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("LeakyRelu", {}),
        ("ThresholdedRelu", {"alpha": 0.25}),
        ("Elu", {"alpha": 2.0}),
        ("Selu", {}),
        ("Celu", {"alpha": 2.0}),
        ("Shrink", {"bias": 1.5}),
        ("HardSigmoid", {"beta": 0.3}),
        ("HardSwish", {}),
        ("Softsign", {}),
        ("Softplus", {}),
        ("Mish", {}),
        ("Gelu", {"approximate": "tanh"}),
    ],
)
def test_activations_hold_at_large_values(target, operator, attributes):
    check_node(target, operator, [X], **attributes)


def test_a_gate_in_float16_is_rounded_once(target):
    gate, x = random(40, dtype=np.float16), random(40, dtype=np.float16, seed=1)
    expected = gate.astype(float) / (1 + np.exp(-gate.astype(float))) * x
    check_node(target, "SwiGLU", [gate, x], expected.astype(np.float16), opset=28, rtol=1e-3)


@pytest.mark.parametrize(("opset", "shape"), [(6, (3, 1)), (16, (3,))])
def test_a_vector_of_slopes_met_the_channels_in_old_opsets(target, opset, shape):
    x, slope = random(2, 3, 3), random(3)
    check_node(target, "PRelu", [x, const(slope)], np.where(x < 0, x * slope.reshape(shape), x), opset=opset)


def test_slopes_must_broadcast_with_the_input():
    with pytest.raises(ModelError, match="broadcast"):
        run_node("ref", "PRelu", [random(1, 3), random(2, 4)])


def test_a_default_attribute_is_a_float32_in_a_float64_model_too(target):
    (y,) = run_node(target, "LeakyRelu", [np.float64([-1])])
    assert y[0] == -float(np.float32(0.01))
