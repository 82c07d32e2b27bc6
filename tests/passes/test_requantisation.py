"""What follows an integer product folds into one `Rescale`, which changes no result but by a tie."""

import numpy as np
import pytest

from graphkiln.frontends.onnx.operators.quantisation import dequantize, quantize
from graphkiln.ir import DType, check, run_graph
from graphkiln.ops.quantisation import Rescale
from graphkiln.runtime.processor import runnable_cpus
from graphkiln.targets.cpu import prepare
from tests.graphs import agrees, kinds, module_of
from tests.targets.cpu.test_other_cpus import needs_qemu, run_on_arm

RNG = np.random.default_rng(0)
X = RNG.integers(0, 256, (13, 12), np.uint8)


def parameters(g, scale, zero):
    return g.constant(np.float32(scale)), g.constant(zero)


def layer(g, x, columns=64, seed=0):
    """Scales are powers of two, so that all the arithmetic is exact, and ties are common."""
    rng = np.random.default_rng(seed)
    weights = g.constant(rng.integers(-3, 4, (12, columns), np.int8))
    scales = g.constant(2 ** rng.integers(-2, 1, columns).astype(np.float32))
    product = dequantize(g, x, *parameters(g, 0.5, np.uint8(120))) @ dequantize(g, weights, scales)
    return product + rng.integers(-9, 9, columns).astype(np.float32)


def through_bytes(g, x, scale, zero):
    return dequantize(g, quantize(g, x, *parameters(g, scale, zero)), *parameters(g, scale, zero))


def residual_block(g, x):
    a, b = (
        through_bytes(g, layer(g, x, seed=n), 2, zero) for n, zero in enumerate([np.uint8(131), np.int8(-5)])
    )
    return quantize(g, g.apply("max", a - b, 0), *parameters(g, 4, np.uint8(3)))


def rescalings(build):
    graph = prepare(module_of(build, X).graph)
    check(graph)
    return [node.op for node in graph.nodes if isinstance(node.op, Rescale)]


@pytest.mark.parametrize("cpu", runnable_cpus())
def test_ties_and_saturation_are_exact(cpu):
    def build(g, x):
        zeros = [np.uint8(0), np.uint8(77), np.int8(0), np.int8(-101), np.int8(9)]
        cases = [(zero, 1, 64) for zero in zeros] + [(np.uint8(1), 2.0**-40, 64), (np.int8(1), 2.0**-40, 21)]
        return [
            quantize(g, layer(g, x, columns, seed), *parameters(g, scale, zero))
            for seed, (zero, scale, columns) in enumerate(cases)
        ]

    assert len(rescalings(build)) == 7
    agrees(build, X, cpu=cpu)


def test_a_clipping_activation_tightens_the_bounds():
    def build(g, x):
        return quantize(g, g.clip(layer(g, x), -5, 61), *parameters(g, 2, np.uint8(10)))

    assert rescalings(build) == [Rescale(DType.UINT8, -2, 30, 10)]
    agrees(build, X)


def test_a_residual_sum_is_the_epilogue_of_one_product_and_reads_the_bytes_of_the_other():
    assert [str(op.dtype) for op in rescalings(residual_block)] == ["int8", "float32", "uint8"]
    assert kinds(agrees(residual_block, X)).count("Product") == 2


@needs_qemu
def test_on_arm(tmp_path):
    module = module_of(residual_block, X)
    (expected,) = run_graph(module.graph, [X])
    np.testing.assert_array_equal(run_on_arm(module, "armv8-a", X, expected, tmp_path), expected)


@pytest.mark.parametrize(
    "between",
    [
        lambda g, y: y * np.float32(np.inf),
        lambda g, y: y * y,
        lambda g, y: y + RNG.integers(0, 2, (13, 1)).astype(np.float32),
    ],
)
def test_what_is_not_a_finite_sum_by_channel_is_left(between):
    assert not rescalings(lambda g, x: quantize(g, between(g, layer(g, x)), *parameters(g, 2, np.uint8(0))))


def test_floats_that_follow_no_product_keep_every_rounding():
    def build(g, x):
        return quantize(
            g, dequantize(g, x, *parameters(g, 0.1, np.uint8(0))), *parameters(g, 0.2, np.uint8(0))
        )

    assert not rescalings(build)
    agrees(build, X)
