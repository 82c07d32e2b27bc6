import numpy as np
import pytest

from graphkiln.ir import run_graph
from graphkiln.ops import Softmax, attention
from graphkiln.runtime.options import Options
from graphkiln.runtime.processor import runnable_cpus
from graphkiln.targets import cpu as cpu_target
from tests.graphs import agrees, assert_close, compiled, kinds, module_of, normal, run

LENGTHS = [
    {"q": q, "k": k}
    for q, k in [(1, 1), (1, 300), (3, 17), (4, 4), (37, 133), (70, 5), (130, 280), (5, 0), (2, 0), (2, 1100)]
]


def attend(g, q, k, v, adjust, *, zero_nan=False):
    weights = g.emit(Softmax(q.rank - 1), adjust(q @ g.move_axis(k, -1, -2)))
    return (g.where(g.apply("isnan", weights), 0, weights) if zero_nan else weights) @ v


@pytest.mark.parametrize(("depth", "features"), [(32, 32), (13, 70)])
def test_one_kernel_serves_every_length_with_heads_that_share_keys(cpu, depth, features):
    def build(g, q, k, v, bias):
        return attend(g, q, k, v, lambda scores: scores * 0.2 + bias)

    shapes = (2, 3, "q", depth), (2, 1, "k", depth), (2, 1, "k", features), (2, 1, 1, "k")
    assert kinds(agrees(build, *shapes, sizes=LENGTHS, cpu=cpu)) == ["FlashAttention", "JoinAttention"]


def test_a_causal_mask_takes_no_memory(cpu):
    def build(g, q, k, v):
        visible = g.iota(k.shape[1])[None] <= g.iota(q.shape[1])[:, None] + (k.shape[1] - q.shape[1])
        return attend(g, q, k, v, lambda scores: g.where(visible, scores, -np.inf), zero_nan=True)

    code = agrees(build, (2, "q", 16), (2, "k", 16), (2, "k", 16), sizes=LENGTHS, cpu=cpu)
    assert kinds(code) == ["FlashAttention", "JoinAttention"]


@pytest.mark.parametrize("zero_nan", [False, True])
@pytest.mark.parametrize("queries", [3, 20])
def test_rows_that_are_masked_wholly_or_for_a_whole_block(queries, zero_nan):
    mask = normal(queries, 300)
    mask[0], mask[1, :200], mask[2, 250] = -np.inf, -np.inf, np.nan

    def build(g, q, k, v, mask):
        return attend(g, q, k, v, lambda scores: scores + mask, zero_nan=zero_nan)

    assert "FlashAttention" in kinds(agrees(build, (queries, 8), (300, 8), (300, 8), mask))


LOWEST = np.finfo(np.float32).min


def masked(g, q, k, v, visible, how):
    adjust = {
        "added": lambda scores: scores * 0.1 + g.where(visible, g.constant(np.float32(0)), LOWEST),
        "chosen": lambda scores: g.where(visible, scores, -np.inf) * 0.1,
    }
    return attend(g, q, k, v, adjust[how], zero_nan=True)


def band(queries, keys, first, stop):
    """Query `n` sees the keys from `first + n` up to `stop + n`."""
    return np.tri(queries, keys, stop - 1, bool) & ~np.tri(queries, keys, first - 1, bool)


@pytest.mark.parametrize("how", ["added", "chosen"])
def test_a_mask_given_as_data_may_have_any_pattern(cpu, how):
    def build(g, q, k, v, visible):
        return masked(g, q, k, v, visible > 0, how)

    module = module_of(build, (2, 3, "q", 16), (2, 1, "k", 16), (2, 1, "k", 24), (2, 3, "q", "k"))
    code = compiled(module, cpu=cpu)
    for queries, keys in [(1, 900), (3, 70), (70, 301), (9, 1)]:
        patterns = [
            band(queries, keys, *ends) for ends in [(0, 1), (33, 90), (keys - 1, keys), (-9, -2), (5, 700)]
        ]
        for chosen in ([*patterns, normal(queries, keys) > 2], [patterns[1]] * 6, [patterns[3]] * 6):
            visible = np.reshape(chosen, (2, 3, queries, keys)).astype("f")
            arrays = normal(2, 3, queries, 16), normal(2, 1, keys, 16), normal(2, 1, keys, 24), visible
            assert_close(run(code, *arrays)[0], run_graph(module.graph, arrays)[0])


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("how", ["added", "chosen"])
def test_keys_well_outside_a_sliding_window_are_not_read(queries, how):
    def build(g, q, k, v):
        distance = g.iota(k.shape[0])[None] - g.iota(q.shape[0])[:, None]
        return masked(g, q, k, v, (distance >= 200) & (distance < 300), how)

    q, k, v = normal(queries, 8), normal(600, 8), normal(600, 8, seed=1)
    code = agrees(build, q, k, v)
    assert "Map" not in kinds(code)
    (clean,) = run(code, q, k, v)
    k[:180] = v[:180] = k[360:] = v[360:] = np.nan
    np.testing.assert_array_equal(run(code, q, k, v)[0], clean)


@pytest.mark.parametrize("heads", [(), (3,)])
def test_a_mask_that_layers_share_is_not_stored_if_it_is_made_of_rows_and_columns(heads):
    def build(g, x, live):
        visible = (g.iota(live.shape[0])[None] <= g.iota(live.shape[0])[:, None]) & (live[None] > 0)
        bias = g.where(visible, g.constant(np.float32(0)), LOWEST)
        for _ in range(2):
            x = attend(g, x, x, x, lambda scores: scores + bias)
        return x

    module = module_of(build, (*heads, "n", 8), ("n",))
    steps = cpu_target.write_program(cpu_target.prepare(module.graph), Options()).schedule.steps
    length = module.graph.inputs[1].shape[0]
    assert not any(x.shape.count(length) > 1 for step in steps for x in step.writes)
    agrees(build, (*heads, "n", 8), ("n",), sizes=[{"n": 1}, {"n": 150}])


def test_several_computed_masks_make_one_long_formula():
    def build(g, q, k, v, rows, columns):
        masks = [g.apply("tanh", (rows * (2 + n) + columns) * (3 + n) - 1) * (5 + n) for n in range(5)]
        return attention.attend(g, q, k, v, lambda scores: sum(masks, scores))

    assert "FlashAttention" in kinds(agrees(build, (9, 8), (20, 8), (20, 8), (9, 1), (1, 20)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_query_over_many_keys_has_the_same_bits_on_any_threads(dtype):
    shapes = (2, 7, 1, 40), (2, 1, 5000, 40), (2, 1, 5000, 72)
    arrays = [normal(*shape, dtype=dtype) for shape in shapes]
    results = [
        run(agrees(lambda g, *x: attend(g, *x, lambda scores: scores / 3), *arrays, threads=n), *arrays)
        for n in (1, 2)
    ]
    np.testing.assert_array_equal(*results)


@pytest.mark.skipif("x86-64-v3" not in runnable_cpus(), reason="needs a CPU on which int16 is quicker")
@pytest.mark.parametrize("magnitude", [1, 1e-20, 1e20])
def test_int16_attention_is_close_and_ignores_what_hidden_keys_hold(magnitude):
    def build(g, q, k, v):
        distance = g.iota(k.shape[2])[None] - g.iota(q.shape[2])[:, None]
        return masked(g, q, k, v, (distance >= -90) & (distance < 170), "chosen")

    module = module_of(build, (2, 2, "q", 64), (2, 1, "k", 64), (2, 1, "k", 70))
    code = compiled(module, cpu="x86-64-v3", precision="fast")
    assert "PairValues" in kinds(code)
    for queries, keys in [(1, 600), (5, 1), (5, 0), (150, 301), (70, 264)]:
        q, k, v = (normal(*x) for x in [(2, 2, queries, 64), (2, 1, keys, 64), (2, 1, keys, 70)])
        k[1], v[1, :, :, 0] = 0, 5  # even weights on a column of peaks: the largest sums that there can be
        q, k, v = q / np.float32(magnitude), k * np.float32(magnitude), v * np.float32(magnitude)
        v[:, :, 200:] *= 1e9
        (actual,), (expected,) = run(code, q, k, v), run_graph(module.graph, [q, k, v])
        for rows in (slice(30), slice(None)):
            assert_close(actual[:, :, rows], expected[:, :, rows], 1e-3)


@pytest.mark.skipif("x86-64-v3" not in runnable_cpus(), reason="needs a CPU on which int16 is quicker")
def test_int16_attention_keeps_a_long_tail_of_tiny_weights():
    q, k, v = np.zeros((100, 64), "f"), np.zeros((130, 64), "f"), np.ones((130, 64), "f")
    q[:, 0], k[0, 0], v[0, 1:] = 1, 11.2, 0  # every other key has less than half a step of weight
    module = module_of(lambda g, *x: attend(g, *x, lambda scores: scores), q, k, v)
    (y,) = run(compiled(module, cpu="x86-64-v3", precision="fast"), q, k, v)
    np.testing.assert_allclose(y[:, 1], 129 / (np.exp(11.2) + 129), rtol=0.02)
