import numpy as np
import pytest

from tests.onnx_models import check_node, const, random

MICROSOFT = {"domain": "com.microsoft"}
X, Y = random(2, 3, 24), random(2, 3, 24, seed=1)


@pytest.mark.parametrize("rates", [[], [Y]])
def test_linear_attention_gate(target, rates):
    inputs = [X * 40, const(random(24)), const(-abs(random(24, seed=1))), *rates]
    check_node(target, "LinearAttentionGate", inputs, outputs=1 + len(rates), **MICROSOFT)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        (np.float32, {"dynamic": True}),
        (np.float32, {"activation": "sigmoid", "epsilon": 0.5}),
        (np.float16, {}),
    ],
)
def test_gated_rms_normalisation(target, dtype, attributes):
    inputs = [X.astype(dtype), const(random(8, dtype=dtype)), Y.astype(dtype)]
    check_node(target, "GatedRMSNorm", inputs, rtol=max(1e-4, np.finfo(dtype).eps), **MICROSOFT, **attributes)


def test_gated_add(target):
    check_node(target, "GatedAdd", [X, Y, random(2, 3, 1)], **MICROSOFT)
