import numpy as np
import pytest

import graphkiln
from graphkiln.errors import GraphkilnError, InputError
from tests.onnx_models import (
    assert_same,
    check_node,
    const,
    node_model,
    onnxruntime_outputs,
    onnxruntime_session,
    random,
    run,
    run_node,
)

ANGLES = random(32, 8)
TABLES = [const(np.cos(ANGLES)), const(np.sin(ANGLES))]


def grouped(queries, past, totals, *extras):
    batch = len(totals)
    new = [random(batch, queries, width, seed=seed) for seed, width in enumerate([64, 32, 32])]
    cache = [random(batch, 2, past, 16, seed=seed) for seed in range(2)]
    return [*new, *cache, np.int32(totals) - 1, np.int32(max(totals)), *extras]


GROUPED = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "domain": "com.microsoft", "dynamic": True}


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (grouped(3, 0, [3, 3], *TABLES), {"do_rotary": 1}),
        (grouped(1, 4, [5, 3], *TABLES), {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0}),
        (grouped(3, 9, [7]), {"local_window_size": 2, "scale": 0.1}),
        (grouped(1, 4, [5, 5], None, None, None, random(2, 1, 1, 5), random(4)), {}),
        (grouped(1, 4, [5, 2]), {"smooth_softmax": 1}),
        (grouped(3, 0, [3, 2], *TABLES, np.int64([[2, 2, 0], [5, 6, 7]])), {"do_rotary": 1}),
        (grouped(3, 2, [5], *TABLES, np.int64([[7, 1, 4]])), {"do_rotary": 1}),
        (grouped(3, 0, [3, 1]), {"local_window_size": 1}),
        (grouped(3, 0, [3, 2]), {"causal": 0}),
    ],
    ids=[
        "prompt",
        "ragged step",
        "roomy cache",
        "bias and sink",
        "smooth",
        "positions of a prompt",
        "later positions",
        "padded prompt",
        "both ways",
    ],
)
def test_group_query_attention(target, inputs, attributes):
    check_node(target, "GroupQueryAttention", inputs, **GROUPED, **attributes)


def test_group_query_attention_with_packed_inputs(target):
    q, k, v, *rest = grouped(1, 4, [5])
    check_node(target, "GroupQueryAttention", [np.concatenate([q, k, v], 2), None, None, *rest], **GROUPED)


def test_a_sequence_longer_than_its_cache_stops_the_run(target):
    with pytest.raises(InputError, match="seqlens_k"):
        run_node(target, "GroupQueryAttention", grouped(1, 2, [5]), **GROUPED)


@pytest.mark.parametrize("stage", [1, 2])
def test_scores_as_an_output(target, stage):
    options = GROUPED | {"outputs": 4, "qk_output": stage, "softcap": 2.0, "local_window_size": 3}
    check_node(
        target,
        "GroupQueryAttention",
        grouped(2, 6, [5], None, None, None, random(1, 4, 2, 5), random(4)),
        **options,
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_layer_that_shares_the_cache_of_another(target, dynamic):
    q, k, v, *rest = grouped(3, 7, [6], *TABLES)
    options = GROUPED | {"dynamic": dynamic, "do_rotary": 1, "local_window_size": 4}
    check_node(target, "GroupQueryAttention", [q, k[:, :0], v[:, :0], *rest], **options)


@pytest.mark.parametrize("window", [{}, {"sliding_window_cache": 1, "local_window_size": 6}])
def test_padded_chunks(target, window):
    totals, counts = [7, 3, 4], [2, 3, 0]
    inputs = grouped(3, 8, totals, *TABLES, *[None] * 7, np.int32(counts))
    proto, feeds = node_model("GroupQueryAttention", inputs, do_rotary=1, **GROUPED, **window)
    (y, *caches), (expected, *expected_caches) = run(target, proto, feeds), onnxruntime_outputs(proto, feeds)
    for sequence, (total, count) in enumerate(zip(totals, counts, strict=True)):
        assert_same(y[sequence, :count], expected[sequence, :count])
        assert_same(*([x[sequence, :, :total] for x in pair] for pair in (caches, expected_caches)))


@pytest.mark.parametrize("capacity", [4, 6])
def test_a_window_slides_through_its_cache(target, capacity):
    def step(queries, totals):
        inputs = grouped(
            queries, capacity, totals, *TABLES, None, random(1, 4, queries, max(totals)), random(4)
        )
        options = {"sliding_window_cache": 1, "local_window_size": 4, "do_rotary": 1, **GROUPED}
        return node_model("GroupQueryAttention", inputs, **options)

    proto, _ = step(1, [1])
    program, session = graphkiln.compile(proto, target=target), onnxruntime_session(proto)
    steps = [(3, [3]), (11, [11]), (2, [7]), (9, [20]), (1, [2, 4, 5, 6, 7, 8, 9, 10, 30])]
    for queries, totals in steps:
        _, feeds = step(queries, totals)
        (y, *caches), (expected, *expected_caches) = program.run(feeds).values(), session.run(None, feeds)
        assert_same(y, expected)
        for sequence, total in enumerate(totals):
            resident = total
            while resident > capacity:
                resident -= capacity - 3
            assert_same(*([x[sequence, :, :resident] for x in pair] for pair in (caches, expected_caches)))


@pytest.mark.parametrize(
    ("bits", "granularity", "queries", "totals"),
    [
        (8, "PER_TENSOR", 3, [3, 3]),
        (8, "PER_CHANNEL", 1, [5, 2]),
        (4, "PER_CHANNEL", 2, [6]),
        (4, "PER_TENSOR", 3, [3]),
    ],
)
def test_a_quantised_cache(target, bits, granularity, queries, totals):
    shape = (1,) if granularity == "PER_TENSOR" else (1, 2, 1, 16)
    scales = [const((1 + abs(random(*shape, seed=seed))) / 2 ** (bits - 1)) for seed in range(2)]
    inputs = grouped(queries, 4, totals, *[None] * 5, *scales)
    codes = np.random.default_rng(0).integers(0, 256, (2, len(totals), 2, 4, 2 * bits), np.uint8)
    inputs[3:5] = codes.view(np.int8) if bits == 8 else codes
    options = {"kv_cache_bit_width": bits, "k_quant_type": granularity, "v_quant_type": granularity}
    check_node(target, "GroupQueryAttention", inputs, **GROUPED, **options)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"k_quant_type": "PER_TENSOR"}, "k_scale"),
        ({"sliding_window_cache": 1}, "local_window_size"),
        ({"sliding_window_cache": 1, "local_window_size": 5}, "cannot hold a window of 5"),
    ],
)
def test_a_cache_that_makes_no_sense_is_refused(attributes, cause):
    with pytest.raises(GraphkilnError, match=cause):
        run_node("ref", "GroupQueryAttention", grouped(1, 4, [5]), **GROUPED, **attributes)


def test_an_empty_batch_with_given_positions(target):
    q, k, v, *cache, last, total = grouped(3, 0, [3])
    inputs = [*(x[:0] for x in (q, k, v, *cache, last)), total, *TABLES, np.zeros((0, 3), np.int64)]
    assert run_node(target, "GroupQueryAttention", inputs, **GROUPED, do_rotary=1)[0].shape == (0, 3, 64)


def test_one_norm_without_the_other_is_refused():
    with pytest.raises(GraphkilnError, match="must be given together"):
        run_node("ref", "GroupQueryAttention", grouped(1, 4, [5], *[None] * 7, random(16)), **GROUPED)


def test_a_bias_must_cover_a_sequence_that_has_slid(target):
    inputs = grouped(1, 4, [9], None, None, None, random(1, 1, 1, 8))
    with pytest.raises(InputError, match="attention_bias must cover is 9"):
        run_node(
            target, "GroupQueryAttention", inputs, **GROUPED, sliding_window_cache=1, local_window_size=3
        )
