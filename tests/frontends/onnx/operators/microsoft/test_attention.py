import numpy as np
import pytest

from graphkiln.errors import InputError, ModelError
from tests.onnx_models import check_node, const, random, run_node

MICROSOFT = {"domain": "com.microsoft", "dynamic": True}
X, WEIGHTS, BIAS = random(2, 3, 8), const(random(8, 24) / 3), const(random(24))
FLAGS = np.int32([[1, 1, 1, 1, 0], [0, 1, 1, 0, 0]])
ANGLES = random(12, 8)
TABLES = [const(np.cos(ANGLES)), const(np.sin(ANGLES))]


@pytest.mark.parametrize(
    ("extras", "attributes"),
    [
        ([np.int32([3, 1])], {}),
        ([np.int32([3, 2, 1, 0])], {"scale": 0.2}),
        ([FLAGS[:, :3], None, random(1, 2, 3, 3)], {"qkv_hidden_sizes": [6, 6, 12]}),
        ([np.int32(random(2, 3, 3) > 0)], {"mask_filter_value": -2.0}),
        ([FLAGS, random(2, 2, 2, 2, 4)], {"unidirectional": 1, "outputs": 2}),
    ],
)
def test_attention_with_its_projection(target, extras, attributes):
    check_node(target, "Attention", [X, WEIGHTS, BIAS, *extras], num_heads=2, **MICROSOFT, **attributes)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([X, random(2, 5, 8), random(2, 5, 12), const(random(28)), FLAGS, random(2, 1, 3, 5)], {}),
        ([X, random(2, 2, 5, 4), random(2, 2, 5, 4, seed=1), BIAS, np.int32([2, 5])], {}),
        (
            [X, X * 2, -X, None, None, None, random(2, 2, 2, 4), random(2, 2, 2, 4, seed=1)],
            {"unidirectional": 1, "outputs": 3},
        ),
    ],
)
def test_multi_head_attention(target, inputs, attributes):
    check_node(target, "MultiHeadAttention", inputs, num_heads=2, **MICROSOFT, **attributes)


def test_packed_heads(target):
    packed, options = random(2, 3, 2, 3, 4), {"num_heads": 2, **MICROSOFT}
    q, k, v = (packed[:, :, :, part].reshape(X.shape) for part in range(3))
    expected = run_node("ref", "MultiHeadAttention", [q, k, v], **options)
    check_node(target, "MultiHeadAttention", [packed], expected, **options)
    check_node(target, "MultiHeadAttention", [q, packed[:, :, :, 1:]], expected, **options)


@pytest.mark.parametrize(
    ("x", "positions", "attributes"),
    [
        (random(2, 3, 32), np.int64([4]), {}),
        (
            random(2, 2, 3, 20),
            np.int64([[0, 1, 2], [5, 3, 9]]),
            {"interleaved": 1, "rotary_embedding_dim": 16, "num_heads": 2},
        ),
    ],
)
def test_rotary_embedding(target, x, positions, attributes):
    check_node(target, "RotaryEmbedding", [x, positions, *TABLES], **MICROSOFT, **attributes)


def grouped(queries, past, totals, *extras):
    batch = len(totals)
    new = [random(batch, queries, width, seed=seed) for seed, width in enumerate([64, 32, 32])]
    held = (np.arange(past) < np.int32(totals)[:, None] - queries)[:, None, :, None]
    cache = [random(batch, 2, past, 16, seed=seed) * held for seed in range(2)]
    return [*new, *cache, np.int32(totals) - 1, np.int32(max(totals)), *extras]


GROUPED = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **MICROSOFT}


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (grouped(3, 0, [3, 3], *TABLES), {"do_rotary": 1}),
        (grouped(1, 4, [5, 3], *TABLES), {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0}),
        (grouped(3, 9, [7]), {"local_window_size": 2, "scale": 0.1}),
        (grouped(1, 4, [5, 5], None, None, None, random(2, 1, 1, 5), random(4)), {}),
        (grouped(1, 4, [5, 2]), {"smooth_softmax": 1}),
    ],
    ids=["prompt", "ragged step", "roomy cache", "bias and sink", "smooth"],
)
def test_group_query_attention(target, inputs, attributes):
    check_node(target, "GroupQueryAttention", inputs, **GROUPED, **attributes)


def test_group_query_attention_with_packed_inputs(target):
    q, k, v, *rest = grouped(1, 4, [5])
    check_node(target, "GroupQueryAttention", [np.concatenate([q, k, v], 2), None, None, *rest], **GROUPED)


def test_a_sequence_longer_than_its_cache_stops_the_run(target):
    with pytest.raises(InputError, match="seqlens_k"):
        run_node(target, "GroupQueryAttention", grouped(1, 2, [5]), **GROUPED)


def test_a_quantised_cache_is_refused():
    with pytest.raises(ModelError, match="k_quant_type"):
        run_node("ref", "GroupQueryAttention", grouped(1, 4, [5]), k_quant_type="PER_TENSOR", **GROUPED)
