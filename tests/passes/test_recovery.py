"""Normalisation, GELU and softmax, in the spellings of several frameworks."""

import math

import numpy as np
import pytest

from graphkiln.ir import DType, run_graph
from graphkiln.ops import Normalize, Softmax
from graphkiln.passes import optimise
from tests.passes.harness import M, N, assert_becomes, build, optimised, steps, tensor, weights

SCALE, BIAS, EPSILON = weights(6), weights(6, seed=1), 2.0**-10


def mean(g, x, axis=-1):
    return g.mean(x, [axis])


def deviation(g, x, axis=-1):
    return g.apply("sqrt", mean(g, g.apply("pow", x - mean(g, x), 2), axis) + EPSILON)


def as_torch(g, x):
    return (x - mean(g, x)) / deviation(g, x) * SCALE + BIAS


def as_tensorflow(g, x):
    factor = 1 / deviation(g, x) * SCALE
    return x * factor + (BIAS - mean(g, x) * factor)


def as_flax(g, x):
    variance = g.apply("max", 0, mean(g, x * x) - mean(g, x) * mean(g, x))
    return (x - mean(g, x)) * (g.apply("pow", EPSILON + variance, -0.5) * SCALE) + BIAS


def scale_first(g, x):
    return SCALE * (x - mean(g, x)) / deviation(g, x) + BIAS


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT16])
@pytest.mark.parametrize("function", [as_torch, as_tensorflow, as_flax, scale_first])
def test_layer_normalisation(function, dtype):
    graph = optimised(function, tensor(N, M, 6, dtype=dtype), tolerance=1e-4 if dtype.bits == 32 else 2e-2)
    assert steps(graph) == "Normalize mul add"
    assert Normalize((2,), EPSILON) in [node.op for node in graph.nodes]


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("axes", [(1,), (1, 2), (2,)])
def test_a_decomposed_normalisation_comes_back(axes, centred):
    op = Normalize(axes, EPSILON, centred)
    assert_becomes(op.decompose, lambda g, x: g.emit(op, x), tensor(N, M, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda g, x: (x - mean(g, x)) / (deviation(g, x) + EPSILON),
        lambda g, x: x / deviation(g, x),
        lambda g, x: (x + mean(g, x)) / deviation(g, x),
        lambda g, x: (x - mean(g, x, 0)) / deviation(g, x),
        lambda g, x: (x - mean(g, x)) / deviation(g, x, 0),
        lambda g, x: (x - mean(g, x)) / g.reshape(deviation(g, x), (1, 6)),
        lambda g, x: (x - mean(g, x)) * deviation(g, x),
        lambda g, x: x / g.apply("sqrt", g.reduce("add", x * x, [1]) / 5),
        lambda g, x: x / g.apply("sqrt", g.reduce("add", x * x, [1])),
    ],
)
def test_what_only_looks_like_layer_normalisation(function):
    graph = optimised(function, tensor(6, 6))
    assert not any(isinstance(node.op, Normalize) and node.op.centred for node in graph.nodes)


def test_an_infinite_scale_that_is_spread_over_both_terms_still_gives_nan():
    def normalised(g, x, scale):
        factor = 1 / deviation(g, x) * scale
        return x * factor + (BIAS - mean(g, x) * factor)

    graph = optimise(build(normalised, tensor(6), tensor(6)))
    (y,) = run_graph(graph, [np.arange(6, dtype=np.float32), np.full(6, np.inf, np.float32)])
    assert np.isnan(y).all()


def test_a_piece_that_is_also_an_output_survives():
    graph = optimised(lambda g, x: (as_torch(g, x), mean(g, x)), tensor(N, 6))
    assert steps(graph) == "Reduce div Normalize mul add"


def test_group_normalisation_keeps_channels_apart_from_space():
    def exported(g, x):
        normalised = g.emit(Normalize((2,), EPSILON), g.reshape(x, (N, 2, 3 * M * 4)))
        return g.reshape(normalised * weights(2, 1) + weights(2, 1, seed=1), x.shape)

    graph = optimised(exported, tensor(N, 6, M, 4))
    assert steps(graph) == "Reshape Normalize mul add Reshape"
    (node,) = (node for node in graph.nodes if isinstance(node.op, Normalize))
    assert (node.op.axes, node.output.shape) == ((2, 3, 4), (N, 2, 3, M, 4))


def test_group_normalisation_is_found_between_casts():
    def exported(g, x):
        rounded = g.cast(g.cast(g.reshape(x, (N, 2, 3 * M * 4)), DType.FLOAT16), DType.FLOAT32)
        return g.reshape(g.cast(g.emit(Normalize((2,), EPSILON), rounded), DType.FLOAT64), x.shape)

    graph = optimised(exported, tensor(N, 6, M, 4))
    assert [node.op.axes for node in graph.nodes if isinstance(node.op, Normalize)] == [(2, 3, 4)]


def cubic(g, x):
    return math.sqrt(2 / math.pi) * (x + 0.044715 * g.apply("pow", x, 3))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda g, x: x * (g.apply("erf", x / math.sqrt(2)) + 1) * 0.5, "gelu"),
        (lambda g, x: 0.5 * x * (1 + g.apply("erf", x * 0.70711)), "gelu"),
        (lambda g, x: x * (0.5 + 0.5 * g.apply("erf", x / 1.4142135)), "gelu"),
        (lambda g, x: x / 2 + x / 2 * g.apply("erf", x / math.sqrt(2)), "gelu"),
        (lambda g, x: x * 0.5 * (1 - g.apply("erf", -x / math.sqrt(2)) * -1), None),
        (lambda g, x: 0.5 * x * (1 + g.apply("tanh", cubic(g, x))), "gelu_tanh"),
        (lambda g, x: 0.5 * x * (1 + g.apply("tanh", x * 0.79788456 * (1 + 0.044715 * x * x))), "gelu_tanh"),
        (lambda g, x: x * g.apply("sigmoid", 2 * cubic(g, x)), "gelu_tanh"),
        (lambda g, x: 0.5 * x * (1 + g.apply("erf", x * 0.7)), None),
        (lambda g, x: 0.5 * x * (2 + g.apply("erf", x / math.sqrt(2))), None),
        (lambda g, x: 0.5 * g.apply("abs", x) * (1 + g.apply("erf", x / math.sqrt(2))), None),
        (lambda g, x: x * g.apply("sigmoid", 1.702 * x), None),
    ],
)
def test_gelu(function, name):
    found = steps(optimised(lambda g, x: function(g, x * 3 + 1), tensor(N, M)))
    assert found == f"mul add {name}" if name else "gelu" not in found


@pytest.mark.parametrize("axis", [0, 1])
def test_a_decomposed_softmax_comes_back(axis):
    assert_becomes(Softmax(axis).decompose, lambda g, x: g.emit(Softmax(axis), x), tensor(N, M))


def test_softmax_needs_no_shift_of_its_own():
    assert (
        steps(optimised(lambda g, x: g.emit(Softmax(1), x - g.reduce("max", x, [1])), tensor(N, M)))
        == "Softmax"
    )


def test_a_softmax_that_can_overflow_stays_in_pieces():
    def function(g, x):
        powers = g.apply("exp", x * np.float32(100))
        return powers / g.reduce("add", powers, [1])

    assert "Softmax" not in steps(optimised(function, tensor(N, M)))


def test_a_softmax_over_flattened_rows_runs_on_the_original_axes():
    def function(g, x):
        return g.reshape(g.emit(Softmax(1), g.reshape(x, (N * 3, M))), x.shape)

    assert_becomes(function, lambda g, x: g.emit(Softmax(2), x), tensor(N, 3, M))
