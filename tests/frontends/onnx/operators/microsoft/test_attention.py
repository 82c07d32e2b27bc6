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


@pytest.mark.parametrize(("widths", "cause"), [([16, 16, -8], "negative"), ([8, 8, 8, 0], "3 values")])
def test_widths_that_make_no_sense_are_refused(widths, cause):
    with pytest.raises(ModelError, match=cause):
        run_node("ref", "Attention", [X, WEIGHTS, BIAS], num_heads=2, qkv_hidden_sizes=widths, **MICROSOFT)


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


@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (random(2, 3, 32), {"mrope_section": [2, 3, 3], "scale": 0.5, "num_heads": 2}),
        (random(2, 2, 3, 16), {"mrope_section": [5, 2, 1], "mrope_layout": 1, "interleaved": 1}),
        (
            random(2, 3, 40),
            {"mrope_section": [1, 3, 4], "mrope_layout": 1, "rotary_embedding_dim": 16, "num_heads": 2},
        ),
    ],
)
def test_rotary_embedding_in_time_height_and_width(target, x, attributes):
    positions = random(3, 2, 3, dtype=np.uint8).astype(np.int64)
    check_node(target, "MRotaryEmbedding", [x, positions, *TABLES], **MICROSOFT, **attributes)


def roomy(queries, held):
    """Queries, keys and values for two beams of two prompts, and then a past with room for six rows."""
    new = [random(4, queries, 8, seed=seed) for seed in range(3)]
    return new, [random(4, 2, 6, 4), random(4, 2, 6, 4, seed=1), np.int32([held])]


BEAM_SOURCES = np.int32(random(2, 2, 6) > 0)


@pytest.mark.parametrize(("queries", "held", "sources"), [(2, 3, None), (2, 0, None), (1, 4, BEAM_SOURCES)])
def test_multi_head_attention_within_a_buffer(target, queries, held, sources):
    new, past = roomy(queries, held)
    inputs = [*new, BIAS, None, random(1, 2, queries, held + queries), *past, sources]
    check_node(target, "MultiHeadAttention", inputs, num_heads=2, unidirectional=1, outputs=3, **MICROSOFT)


def test_a_full_buffer_stops_the_run(target):
    new, past = roomy(2, 5)
    with pytest.raises(InputError, match="past_sequence_length"):
        run_node(target, "MultiHeadAttention", [*new, None, None, None, *past], num_heads=2, **MICROSOFT)


def test_attention_of_one_token(target):
    new, past = roomy(1, 4)
    inputs = [*new, None, None, *past, np.int32([2]), BEAM_SOURCES, BIAS]
    options = {"num_heads": 2, "past_present_share_buffer": 1, "outputs": 3, **MICROSOFT}
    check_node(target, "DecoderMaskedMultiHeadAttention", inputs, **options)
