import numpy as np
import pytest

from graphkiln.ir import DType
from graphkiln.ops import Cumulative, Normalize, Softmax, Sort
from graphkiln.ops.normalisation import LogSoftmax
from tests.graphs import agrees, compiled, kinds, module_of, normal, run

SIZES = [dict(zip("abc", shape, strict=True)) for shape in [(2, 3, 5), (1, 300, 17), (2, 1, 9000), (3, 0, 4)]]


@pytest.mark.parametrize("combine", ["add", "max"])
def test_every_choice_of_axes(cpu, combine):
    def build(g, x):
        return [g.reduce(combine, x, axes) for axes in ([0], [1], [2], [0, 2], [1, 2], [0, 1, 2])]

    agrees(build, ("a", "b", "c"), sizes=SIZES, tolerance=1e-4, cpu=cpu)


def test_a_long_sum_keeps_its_precision():
    code = compiled(module_of(lambda g, x: g.reduce("add", x, [0]), ("n",)))
    assert run(code, np.full(20_000_000, 0.1, np.float32))[0] == pytest.approx(2e6, rel=1e-5)


def test_nan_wins_a_maximum_wherever_it_is():
    x = normal(40, 40)
    np.fill_diagonal(x[:39], np.nan)
    agrees(lambda g, x: [g.reduce("max", x, [0]), g.reduce("min", x, [1])], x)


def test_softmax_and_normalisation_along_any_axis(cpu):
    def build(g, x):
        softmaxes = [g.emit(op(axis), x * 5) for axis in (1, 2) for op in (Softmax, LogSoftmax)]
        return [*softmaxes, *(g.emit(Normalize(axes, 1e-5), x) for axes in [(2,), (1,), (1, 2)])]

    agrees(build, ("a", "b", "c"), sizes=SIZES, cpu=cpu)


@pytest.mark.parametrize("length", [2, 11, 16, 70])
def test_softmax_of_rows_with_ties_and_wild_values(length):
    x = normal(5, length)
    x[0, :2], x[1, 0], x[2, -1], x[3, 1] = 9, -np.inf, np.nan, np.inf
    agrees(lambda g, x: [g.emit(Softmax(1), x), g.emit(LogSoftmax(1), x)], x)


def test_layer_normalisation_is_one_kernel_and_survives_a_large_mean():
    def build(g, x):
        return g.emit(Normalize((1,), 1e-5), x) * normal(384) + normal(384, seed=1)

    assert kinds(agrees(build, normal(5, 384) + 1000, tolerance=1e-3)) == ["RowNormalize"]


def test_group_normalisation_of_a_channels_last_tensor():
    def build(g, x):
        image = g.transpose(x, (0, 3, 1, 2))
        grouped = g.reshape(image, (2, 8, 4, *image.shape[2:]))
        return g.reshape(g.emit(Normalize((2, 3, 4), 1e-5), grouped), image.shape) * normal(32, 1, 1)

    agrees(build, (2, "h", "w", 32), sizes=[{"h": 20, "w": 31}, {"h": 1, "w": 1}])


def test_running_totals():
    agrees(
        lambda g, x: [g.emit(Cumulative("add", axis), x) for axis in range(3)], ("a", "b", "c"), sizes=SIZES
    )


@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable_with_nan_last(descending):
    x = np.round(normal(3, 500) * 3)
    x[1, ::7], x[2, ::5] = np.nan, -0.0

    def build(g, x):
        whole = g.cast(x[:1], DType.INT64)
        return [g.emit(Sort(1, n, descending), y) for y, n in [(x, 500), (x, 9), (whole, 20), (x, 0)]]

    agrees(build, x)
