import numpy as np
import pytest

from graphkiln.errors import GraphkilnError
from tests.onnx_models import check_node, const, node_model, onnxruntime_outputs, random, run_node

MICROSOFT = {"domain": "com.microsoft", "outputs": 2}


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (
            [random(2, 20, 7), const(random(20, 1, 4)), const(random(20)), random(2, 20, 3)],
            {"activation": "silu"},
        ),
        (
            [random(1, 20, 1), const(random(20, 1, 3)), None, random(1, 20, 4)],
            {"dilation": 2, "dynamic": True},
        ),
        ([random(2, 5, 2, 3), random(6, 1, 3), None, random(2, 2, 2, 3)], {"channels_last": 1}),
        ([random(1, 4, 2), const(random(4, 1, 4))], {}),
        ([random(1, 4, 2), const(random(4, 1, 1))], {}),
    ],
    ids=["prompt", "dilated step", "channels last", "no past", "one tap"],
)
def test_causal_convolution(target, inputs, attributes):
    check_node(target, "CausalConvWithState", inputs, **MICROSOFT, **attributes)


def linear(tokens=5, heads=(2, 2, 2), depth=8, features=16, decays=1, rates=None):
    """`heads` counts those of the queries, the keys and the values."""
    asking, keyed, valued = heads
    return [
        random(2, tokens, asking * depth),
        random(2, tokens, keyed * depth, seed=1) / np.float32(depth**0.5),
        random(2, tokens, valued * features, seed=2),
        random(2, valued, depth, features),
        -abs(random(2, tokens, valued * decays)),
        abs(random(2, tokens, rates or valued, seed=3)).clip(0, 1),
    ], {"q_num_heads": asking, "kv_num_heads": valued}


@pytest.mark.parametrize(
    ("form", "attributes"),
    [
        ({"features": 128, "tokens": 30}, {"dynamic": True}),
        ({"features": 70, "decays": 8, "tokens": 1}, {"scale": 0.5}),
        ({"heads": (6, 2, 2), "features": 3, "rates": 1}, {"update_rule": "delta"}),
        ({"heads": (2, 2, 4)}, {}),
        ({"heads": (4, 1, 2), "decays": 8}, {"update_rule": "gated"}),
    ],
    ids=["prompt", "step", "shared state", "shared queries", "shared keys"],
)
def test_linear_attention(target, form, attributes):
    inputs, heads = linear(**form)
    program = check_node(target, "LinearAttention", inputs, **MICROSOFT, **heads, **attributes)
    assert target == "ref" or not program.fallbacks


def test_the_standard_form_with_no_past(target):
    inputs, heads = linear()
    options = {"update_rule": "linear", "outputs": 2, **heads}
    expected = onnxruntime_outputs(
        *node_model("LinearAttention", inputs[:3], domain="com.microsoft", **options)
    )
    check_node(target, "LinearAttention", inputs[:3], expected, opset=27, **options)


@pytest.mark.parametrize(
    ("given", "form", "cause"), [(4, {}, "decay"), (5, {}, "beta"), (6, {"heads": (2, 3, 4)}, "3 heads")]
)
def test_linear_attention_that_makes_no_sense_is_refused(given, form, cause):
    inputs, heads = linear(**form)
    with pytest.raises(GraphkilnError, match=cause):
        run_node("ref", "LinearAttention", inputs[:given], **MICROSOFT, **heads)


def test_the_state_after_each_token(target):
    inputs, _ = linear(tokens=3, heads=(2, 2, 4))
    steps = [
        onnxruntime_outputs(
            *node_model(
                "LinearAttention",
                [x if x.ndim == 4 else x[:, :end] for x in inputs],
                q_num_heads=2,
                kv_num_heads=4,
                **MICROSOFT,
            )
        )
        for end in (1, 2, 3)
    ]
    expected = [*steps[-1], np.stack([state for _, state in steps], 1)]
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4}
    check_node(target, "LinearAttention", inputs, expected, opset=29, outputs=3, **heads)


@pytest.mark.parametrize(
    ("leading", "decays", "gate", "is_packed"), [((2, 3), (), "softplus", False), ((6,), (8,), "kda", True)]
)
def test_gated_delta_net(target, leading, decays, gate, is_packed):
    q, k, v = random(*leading, 2, 8), random(*leading, 2, 8, seed=1) / 1e5, random(*leading, 4, 6)
    if is_packed:
        q, k, v = np.concatenate([x.reshape(*leading, -1) for x in (q, k, v)], -1), None, None
    gates = random(*leading, 4, *decays), random(*leading, 4, seed=1)
    inputs = [q, k, v, None, *gates, random(2, 4, 6, 8), const(random(4)), const(random(4, *decays, seed=1))]
    options = {"qk_l2_norm": 1, "gate_activation": gate, "beta_activation": "sigmoid"}
    check_node(target, "GatedDeltaNet", inputs, **options, **MICROSOFT)
