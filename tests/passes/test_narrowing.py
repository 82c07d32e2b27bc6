import pytest

from graphkiln.ops import Attention, MatMul, Normalize, Softmax, attend
from tests.passes.harness import N, assert_stays, optimised, tensor, weights


def encoder_layer(g, x):
    def heads(seed):
        return g.transpose(g.reshape(x @ g.constant(weights(8, 8, seed=seed)), (N, 5, 2, 4)), [0, 2, 1, 3])

    mixed = attend(g, heads(1), heads(2), heads(3), lambda scores: scores + weights(5, 5))
    y = g.emit(Normalize((2,), 1e-5), x + g.reshape(g.transpose(mixed, [0, 2, 1, 3]), x.shape))
    return y + g.apply("gelu", y @ g.constant(weights(8, 8)))


def test_a_layer_computes_only_the_token_that_is_read():
    graph = optimised(lambda g, x: encoder_layer(g, x)[:, 3], tensor(N, 5, 8))
    products = [node.output.shape[-2:] for node in graph.nodes if isinstance(node.op, MatMul | Attention)]
    assert sorted(products) == [(1, 4), (1, 8), (1, 8), (5, 16)]


@pytest.mark.parametrize(
    "function",
    [
        lambda g, x: (y := g.apply("exp", x), y[:1]),
        lambda g, x: g.emit(Softmax(0), x)[:1],
        lambda g, x: g.emit(Normalize((0, 1), 1e-5), x)[:1],
        lambda g, x: g.reshape(g.apply("exp", x), (2, 8))[:1],
    ],
)
def test_work_that_needs_the_other_rows_stays(function):
    assert_stays(function, tensor(4, 4))


def test_a_value_that_is_cut_along_two_axes_is_computed_whole():
    def function(g, x):
        y = g.apply("exp", x)
        return (y + g.transpose(y, [1, 0]))[1:3]

    assert optimised(function, tensor(4, 4)).nodes[0].output.shape == (4, 4)
