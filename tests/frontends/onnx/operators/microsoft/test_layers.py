import numpy as np
import pytest

from tests.onnx_models import check_node, const, random, run_node

MICROSOFT = {"domain": "com.microsoft"}
X = random(2, 3, 8)
GAMMA, BETA, BIAS = (const(random(8, seed=seed)) for seed in range(3))
IMAGE, WEIGHTS = random(2, 8, 4, 5), const(random(8, 8, 3, 3))
SUM_TOO = ["y", "", "", "sum"]


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {}),
        ("FusedMatMul", [X, random(2, 5, 8)], {"transB": 1, "alpha": 0.5}),
        (
            "FusedMatMul",
            [random(4, 2, 3), random(4, 2, 5)],
            {"transA": 1, "transBatchA": 1, "transBatchB": 1},
        ),
        (
            "FusedGemm",
            [X[0], const(random(8, 8)), BIAS],
            {"activation": "LeakyRelu", "activation_alpha": 0.3},
        ),
        ("FusedConv", [IMAGE, WEIGHTS, BIAS, random(2, 8, 2, 3)], {"activation": "Relu"}),
        ("FusedConv", [IMAGE, WEIGHTS], {"activation": "Clip", "activation_params": [0.0, 6.0]}),
        ("FusedConv", [IMAGE, WEIGHTS], {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]}),
        ("SkipLayerNormalization", [X, random(3, 8), GAMMA, BETA, BIAS], {"outputs": SUM_TOO}),
        ("SkipSimplifiedLayerNormalization", [X, X * X, GAMMA, BIAS], {"outputs": SUM_TOO, "epsilon": 0.1}),
    ],
)
def test_fused_layers(target, operator, inputs, attributes):
    check_node(target, operator, inputs, dynamic=True, **MICROSOFT, **attributes)


@pytest.mark.parametrize("full", [False, True])
def test_embedding_layer(target, full):
    ids, mask = np.int32([[1, 5, 2], [7, 0, 0]]), np.int32([[1, 1, 1], [1, 0, 0]])
    segment_ids, segments, *rest = [mask, const(random(2, 8)), mask, ids % 4] if full else [None, None]
    inputs = [ids, segment_ids, const(random(9, 8)), const(random(4, 8)), segments, GAMMA, BETA, *rest]
    check_node(target, "EmbedLayerNormalization", inputs, outputs=3, dynamic=True, **MICROSOFT)


# ONNX Runtime has the rest only on GPUs, so they are compared with the standard forms.


def channels_last(x):
    return np.moveaxis(x, 1, -1)


def test_group_norm(target):
    (y,) = run_node("ref", "GroupNormalization", [IMAGE, GAMMA, BETA], num_groups=2)
    x, skip, options = channels_last(IMAGE), random(2, 8), {"groups": 2, **MICROSOFT}
    check_node(
        target, "GroupNorm", [x, GAMMA, BETA], channels_last(y / (1 + np.exp(-y))), activation=1, **options
    )
    check_node(target, "GroupNorm", [IMAGE, GAMMA, BETA], y, activation=0, channels_last=0, **options)
    inputs = [x - skip[:, None, None] - BIAS.value, GAMMA, BETA, skip, BIAS]
    check_node(target, "SkipGroupNorm", inputs, [channels_last(y), x], outputs=2, activation=0, **options)


def test_channels_last_convolution(target):
    (y,) = run_node("ref", "Conv", [IMAGE, WEIGHTS, BIAS])
    inputs = [channels_last(IMAGE), const(channels_last(WEIGHTS.value)), BIAS]
    check_node(target, "NhwcConv", inputs, channels_last(y), **MICROSOFT)


def test_biases_of_diffusion_models(target):
    biased = X + BIAS.value
    (gate,) = run_node("ref", "Gelu", [biased[..., 4:]])
    check_node(target, "BiasSplitGelu", [X, BIAS], biased[..., :4] * gate, **MICROSOFT)
    check_node(target, "BiasAdd", [X, BIAS, X], biased + X, **MICROSOFT)
