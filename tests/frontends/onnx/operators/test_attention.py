import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from graphkiln.errors import ModelError
from tests.onnx_models import check, check_node, const, graph, node, node_model, random, run_node, tensor

Q, K, V = random(2, 4, 3, 8), random(2, 2, 5, 8), random(2, 2, 5, 6)
PAST = [random(2, 2, 2, 8), random(2, 2, 2, 6)]
MASK = (random(2, 4, 3, 5) > 0) & (np.arange(3) > 0)[:, None]  # the first query sees nothing


def check_with_reference(target, inputs, **options):
    proto, feeds = node_model("Attention", inputs, opset=25, dynamic=True, **options)
    check(target, proto, feeds, ReferenceEvaluator(proto).run(None, feeds))


@pytest.mark.parametrize(
    ("extras", "attributes"),
    [
        ([MASK], {}),
        ([random(3, 4)], {"softcap": 1.5, "scale": 0.7}),
        ([random(2, 1, 3, 7), *PAST], {"is_causal": 1, "outputs": 3}),
        ([None, None, None, np.int64([2, 5])], {"is_causal": 1}),
        ([], {"left_window_size": 1, "right_window_size": 2}),
    ],
)
def test_grouped_heads_under_every_mask(target, extras, attributes):
    check_with_reference(target, [Q, K, V, *extras], **attributes)


def test_heads_may_be_packed(target):
    check_with_reference(
        target, [random(2, 3, 8), random(2, 5, 8), random(2, 5, 6)], q_num_heads=2, kv_num_heads=2
    )


@pytest.mark.parametrize("stage", range(4))
def test_scores_as_an_output(target, stage):
    check_with_reference(
        target, [Q, K, V, MASK], outputs=4, softcap=float(stage), qk_matmul_output_mode=stage
    )


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([Q[:, :3], K, V], "3 query heads cannot share 2"),
        ([Q, K[..., :4], V], "keys and the queries"),
        ([Q, K, V, None, PAST[0]], "together"),
        ([Q[0], K[0], V[0]], "number of heads"),
    ],
)
def test_operands_that_disagree_are_refused(inputs, cause):
    with pytest.raises(ModelError, match=cause):
        run_node("ref", "Attention", inputs, opset=23)


def test_flexible_attention_applies_both_modifiers(target):
    negate = graph([node("Neg", "s", "t")], {"s": tensor(np.float32, [None] * 4)}, ["t"])
    (plain,) = run_node("ref", "Attention", [-Q, K, V], opset=23)
    check_node(target, "FlexAttention", [Q, K, V], plain, domain="ai.onnx.preview", score_mod=negate)
    check_node(target, "FlexAttention", [-Q, K, V], -plain, domain="ai.onnx.preview", prob_mod=negate)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding_of_part_of_each_head(target, interleaved):
    inputs = [
        Q,
        const(random(10, 2)),
        const(random(10, 2, seed=1)),
        random(2, 3, dtype=np.uint8).astype(np.int64),
    ]
    options = {"interleaved": interleaved, "rotary_embedding_dim": 4, "num_heads": 4}
    check_node(target, "RotaryEmbedding", inputs, opset=23, dynamic=True, **options)


def test_rotary_embedding_of_packed_heads(target):
    inputs = [random(2, 3, 16), random(2, 3, 4), random(2, 3, 4, seed=1)]
    check_node(target, "RotaryEmbedding", inputs, opset=23, num_heads=2, dynamic=True)


def test_a_mask_for_one_key_broadcasts_in_opset_23_and_is_padded_from_24(target):
    q, k, v = (random(1, 2, 3, 4, seed=seed) for seed in range(3))
    inputs = [q, k, v, np.ones((3, 1), bool)]
    check_node(target, "Attention", inputs, run_node("ref", "Attention", inputs[:3], opset=23), opset=23)
    check_node(target, "Attention", inputs, v[:, :, :1].repeat(3, 2), opset=24)
