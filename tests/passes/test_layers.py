"""What is folded into convolutions and linear layers, and their merging."""

import numpy as np
import pytest

from graphkiln.ir import DType
from graphkiln.ops import Conv, ConvTranspose, Pool, Window
from tests.passes.harness import M, N, assert_becomes, assert_stays, optimised, steps, tensor, weights

IMAGE = tensor(N, 4, 5)


def window(before, output):
    return Window((3,), (1,), (1,), (before,), (output,))


def convolve(g, x, before=0):
    op = Conv(window(before, x.shape[2] + 2 * before - 2), 2, x.dtype)
    return g.emit(op, x, g.constant(weights(6, 2, 3)))


def deconvolve(g, x):
    return g.emit(ConvTranspose(window(0, 7), 2), x, g.constant(weights(4, 3, 3)))


def linear(g, x, width=6, seed=0):
    return x @ g.constant(weights(x.shape[-1], width, seed=seed), x.dtype)


def test_zero_padding_joins_a_convolution():
    assert_becomes(
        lambda g, x: convolve(g, g.pad(x, (0, 0, 1), (0, 0, 1))), lambda g, x: convolve(g, x, 1), IMAGE
    )
    assert_stays(lambda g, x: convolve(g, g.pad(x, (0, 0, 1), (0, 0, 1), 2)), IMAGE)
    assert_stays(lambda g, x: convolve(g, g.pad(x, (1, 0, 1), (0, 0, 1))), IMAGE)


@pytest.mark.parametrize(
    ("combine", "floor", "fill", "amount", "folds"),
    [
        ("add", -1, 0, 1, True),
        ("max", -1, -np.inf, 1, True),
        ("max", -1, 0, 1, False),
        ("max", 0, 0, 1, True),
        ("max", 0, 0, 3, False),
    ],
)
def test_padding_joins_a_pool_only_where_it_takes_no_part(combine, floor, fill, amount, folds):
    def function(g, x):
        padded = g.pad(g.apply("max", x, floor), (0, 0, amount), (0, 0, 1), fill)
        return g.emit(Pool(combine, window(0, 4 + amount)), padded)

    assert ("Pad" not in steps(optimised(function, IMAGE))) == folds


@pytest.mark.parametrize(
    ("layer", "shape", "name"),
    [(convolve, (6, 1), "Conv"), (deconvolve, (6, 1), "ConvTranspose"), (linear, (6,), "MatMul")],
)
def test_batch_normalisation_folds_into_the_weights(layer, shape, name):
    bias, mean, deviation, scale, shift = (weights(*shape, seed=seed) for seed in range(5))
    graph = optimised(lambda g, x: shift + scale * ((layer(g, x) + bias - mean) / deviation) * 3, IMAGE)
    assert steps(graph) == f"{name} add"


@pytest.mark.parametrize(
    "function",
    [
        lambda g, x: convolve(g, x) * weights(3),
        lambda g, x: linear(g, x) * weights(4, 1),
        lambda g, x: linear(g, x, 1) * weights(6),
        lambda g, x: weights(6) / linear(g, x),
        lambda g, x: linear(g, x) / np.arange(6),
        lambda g, x: linear(g, x) * np.inf,
        lambda g, x: linear(g, x) + 12582912 + -12582912,
        lambda g, x: (y := linear(g, x), y * weights(6)),
        lambda g, x: (x @ (w := g.constant(weights(1, 5, 6))) * weights(6), -x @ w),
        lambda g, x: linear(g, g.cast(x, DType.FLOAT16)) * weights(6),
    ],
)
def test_other_scales_and_shifts_stay(function):
    assert_stays(function, IMAGE)


def test_a_linear_layer_on_flattened_rows_runs_on_the_original_axes():
    def function(g, x):
        return g.reshape(linear(g, g.reshape(x, (N * M, 5))) + weights(6), (N, M, 6))

    assert steps(optimised(function, tensor(N, M, 5))) == "MatMul add"


def test_sibling_layers_merge_with_their_biases():
    def function(g, x):
        layers = linear(g, x, 4, 1) + weights(4), linear(g, x, 2, 2), weights(6) + linear(g, x, 6, 3)
        return tuple(g.reduce("max", layer, [-1]) for layer in layers)

    assert steps(optimised(function, IMAGE)) == "MatMul add Slice Slice Slice Reduce Reduce Reduce"


def test_layers_with_activations_or_shared_weights_stay_apart():
    def shared(g, x):
        w = g.constant(weights(1, 5, 6))
        return tuple(g.reduce("max", y, [-1]) for y in (x @ w, -x @ w, linear(g, x)))

    assert_stays(lambda g, x: g.apply("sigmoid", linear(g, x)) * linear(g, x, seed=1), IMAGE)
    assert_stays(shared, IMAGE)
