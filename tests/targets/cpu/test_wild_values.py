"""A huge value or a NaN reaches only the outputs that read it, whatever method a kernel takes."""

import numpy as np
import pytest

from graphkiln.ir import run_graph
from tests.graphs import compiled, kinds, module_of, normal, run
from tests.targets.cpu.test_products import conv

WILD = [-9999, -1e9, 3e38, np.inf, np.nan]


def assert_stays_put(shape, weights, spots, cpu, **geometry):
    module = module_of(lambda g, x: conv(g, x, weights, **geometry), shape)
    code = compiled(module, cpu=cpu)
    assert "Winograd" in kinds(code)
    for number, spot in enumerate(spots):
        x = normal(*shape)
        x[spot] = WILD[number % len(WILD)]
        with np.errstate(all="ignore"):
            (expected,) = run_graph(module.graph, [x])
        (actual,) = run(code, x)
        np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=3e-4, err_msg=str(spot))


@pytest.mark.parametrize(("side", "channels", "pad"), [(13, 35, 1), (14, 32, 2), (6, 128, 1)])
def test_in_an_image(cpu, side, channels, pad):
    weights = normal(channels, channels, 3, 3) / 64
    pixels = [
        (0, 7, row, column) for row in (0, 1, 2, 3, side - 1) for column in (0, 2, 3, 4, side - 2, side - 1)
    ]
    assert_stays_put((1, channels, side, side), weights, pixels, cpu, pad=pad)


@pytest.mark.parametrize(("taps", "dilation", "pad"), [(3, 1, 2), (7, 3, 18), (11, 2, 10)])
def test_along_a_line(cpu, taps, dilation, pad):
    steps = [(0, 3, step) for step in (*range(9), *range(88, 97))]
    assert_stays_put((1, 64, 97), normal(128, 64, taps) / 64, steps, cpu, dilation=dilation, pad=pad)


def test_a_masked_convolution_does_not_see_what_lies_under_its_zeros():
    weights, x = normal(64, 64, 3, 3) / 24, normal(1, 64, 18, 21)
    weights[:, :, 2], x[:, :, 9:] = 0, -1e9
    module = module_of(lambda g, x: conv(g, x, weights, pad=1), x)
    (actual,), (expected,) = run(compiled(module), x), run_graph(module.graph, [x])
    np.testing.assert_allclose(actual[:, :, :9], expected[:, :, :9], atol=1e-4)


@pytest.mark.parametrize("fill", WILD)
def test_a_causal_convolution_does_not_see_what_fills_its_future(fill):
    module = module_of(lambda g, x: conv(g, x, normal(64, 64, 3) / 14, pad=2), (1, 64, 64))
    code, x = compiled(module), normal(1, 64, 64)
    assert "Winograd" in kinds(code)
    (clean,) = run(code, x)
    for length in range(40, 44):
        filled = np.where(np.arange(64) < length, x, np.float32(fill))
        (y,) = run(code, filled)
        np.testing.assert_allclose(y[..., :length], clean[..., :length], atol=1e-4)


def test_outputs_that_read_only_zeros_are_exactly_zero():
    code = compiled(module_of(lambda g, x: conv(g, x, normal(32, 32, 3, 3)), (1, 32, 18, 18)))
    assert "Winograd" in kinds(code)
    (y,) = run(code, normal(1, 32, 18, 18) * (np.arange(18) >= 8))
    assert y[..., 6:].all()
    assert not y[..., :6].any()
