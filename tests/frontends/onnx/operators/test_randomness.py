import numpy as np
import pytest

import graphkiln
from tests.onnx_models import node_model, parse, run, run_node

COUNT = 40_000


def test_uniform_draws_fill_their_range_evenly(target):
    (x,) = run_node(target, "RandomUniform", [], shape=[COUNT], low=2.0, high=6.0, seed=1.0)
    assert x.min() >= 2 and x.max() < 6
    np.testing.assert_allclose(np.histogram(x, 4, (2, 6))[0], COUNT / 4, rtol=0.04)
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_normal_draws_have_their_moments(target, dtype):
    (x,) = run_node(target, "RandomNormalLike", [np.zeros(COUNT, dtype)], mean=3.0, scale=2.0, seed=2.0)
    normal = (x.astype(float) - 3) / 2
    assert x.dtype == dtype
    np.testing.assert_allclose(
        [(normal**power).mean() for power in (1, 2, 4)], [0, 1, 3], rtol=0.04, atol=0.02
    )


def test_a_seed_fixes_the_draws_on_every_target(target):
    def draw(target, seed):
        return run_node(target, "RandomUniform", [], shape=[9], seed=seed)[0].tolist()

    assert draw(target, 0.0) == draw("ref", 0.0) != draw(target, 0.5)


def test_without_a_seed_each_run_draws_anew(target):
    program = graphkiln.compile(node_model("RandomNormal", [], shape=[9])[0], target=target)
    assert program.run({})["y0"].tolist() != program.run({})["y0"].tolist()


def test_each_trip_of_a_loop_draws_anew(target):
    proto = parse("""(int64 n) => (float[n, 2] y) {
        y = Loop<body = trip (int64 i, bool go) => (bool more, float[2] drawn) {
            more = Identity(go)
            drawn = RandomUniform<shape = [2], seed = 1.0>()
        }>(n, )
    }""")
    assert len(np.unique(run(target, proto, {"n": 5})[0])) == 10


def test_bernoulli_draws_ones_with_the_given_chance(target):
    (x,) = run_node(target, "Bernoulli", [np.tile(np.float32([0, 0.2, 1]), (COUNT, 1))], seed=3.0)
    np.testing.assert_allclose(x.mean(0), [0, 0.2, 1], rtol=0.04)


def test_multinomial_follows_the_logits(target):
    (x,) = run_node(
        target, "Multinomial", [np.float32([[0, -np.inf, np.log(3)]])], sample_size=COUNT, seed=4.0
    )
    assert x.dtype == np.int32
    np.testing.assert_allclose(np.bincount(x[0]) / COUNT, [0.25, 0, 0.75], rtol=0.04)


def test_multinomial_needs_no_memory_for_each_draw_of_each_class(target):
    logits = np.full((3, 50_000), -np.inf, np.float32)
    logits[0, [0, 31_000, -1]], logits[1, 7], logits[2, 9:11] = 5, np.inf, [-1e30, 1e30]
    (x,) = run_node(target, "Multinomial", [logits], sample_size=10_000, seed=1.0, dynamic=True)
    assert [np.unique(row).tolist() for row in x] == [[0, 31_000, 49_999], [7], [10]]


def test_multinomial_of_one_class(target):
    assert run_node(target, "Multinomial", [np.float32([[3]])], sample_size=2)[0].tolist() == [[0, 0]]
