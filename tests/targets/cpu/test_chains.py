import numpy as np
import pytest

from graphkiln.runtime.processor import runnable_cpus
from tests.graphs import agrees, compiled, kinds, module_of, normal, run
from tests.targets.cpu.test_products import conv


def same_bits_for_any_threads(build, x):
    module = module_of(build, ("n", *x.shape[1:]))
    cpu = runnable_cpus()[-1]  # by name, so that this machine's cache does not decide whether bands form
    codes = [compiled(module, threads=threads, cpu=cpu) for threads in (1, 2, 5, 64)]
    assert all("Spread" in kinds(code) for code in codes), "no bands formed"
    first, *others = (run(code, x)[0] for code in codes)
    for other in others:
        np.testing.assert_array_equal(first, other)


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(3, 1, 1), (3, 2, 0), (5, 2, 4)])
def test_an_inverted_residual_block_runs_in_bands(cpu, kernel, stride, pad):
    def build(g, x):
        wide = g.clip(conv(g, x, normal(72, 8, 1, 1)), 0, 6)
        wide = conv(g, wide, normal(72, 1, kernel, kernel), 72, stride=stride, pad=pad)
        return conv(g, g.apply("tanh", wide), normal(16, 72, 1, 1))

    assert "Spread" in kinds(agrees(build, ("n", 8, 301, 23), sizes=[{"n": n} for n in (1, 3, 0)], cpu=cpu))


def test_bands_of_an_image_give_the_same_bits_for_any_threads():
    def build(g, x):
        return conv(
            g, conv(g, conv(g, x, normal(72, 3, 3, 3), pad=1), normal(72, 1, 3, 3), 72), normal(8, 72, 1, 1)
        )

    same_bits_for_any_threads(build, normal(2, 3, 101, 37))


def test_a_large_image_of_one_row_is_not_cut_into_bands(cpu):
    def build(g, x):
        wide = conv(g, conv(g, x, normal(64, 16, 1, 1)), normal(64, 1, 1, 3), 64)
        return conv(g, wide, normal(16, 64, 1, 1))

    assert "Spread" not in kinds(agrees(build, (1, 16, 1, 4000), cpu=cpu))


def perceptron(g, x):
    hidden = g.apply("tanh", g.concat([x, x * x], 1) @ g.constant(normal(20, 48)))
    return (hidden @ g.constant(normal(48, 16)) + hidden[:, 5:21]) @ g.constant(normal(16, 1))


def test_small_layers_over_a_batch_run_in_bands(cpu):
    sizes = [{"n": n} for n in (0, 1, 13, 1000, 5001)]
    assert kinds(agrees(perceptron, ("n", 10), sizes=sizes, cpu=cpu)).count("Spread") == 1


def test_bands_of_rows_give_the_same_bits_for_any_threads():
    same_bits_for_any_threads(perceptron, normal(997, 10))


def test_layers_that_mix_rows_are_not_run_in_bands():
    def build(g, x):
        hidden = x @ g.constant(normal(10, 16))
        return [
            (hidden + hidden[::-1]) @ g.constant(normal(16, 16)),
            hidden[:1] + hidden @ g.constant(normal(16, 16)),
        ]

    assert "Spread" not in kinds(agrees(build, ("n", 10), sizes=[{"n": 500}]))
