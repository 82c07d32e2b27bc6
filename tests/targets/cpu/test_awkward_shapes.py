"""Shapes that take a kernel of their own, or another way through one."""

import numpy as np
import pytest

import graphkiln
from graphkiln.ir import DType, dims
from graphkiln.ops import Pool, Sort, Window
from graphkiln.ops.overlap_add import OverlapAdd
from graphkiln.schedule.strides import nominal
from tests.graphs import agrees, compiled, kinds, module_of, normal, run
from tests.onnx_models import parse
from tests.targets.cpu.test_products import conv, window


def sizes(names, *shapes):
    return [dict(zip(names, shape, strict=True)) for shape in shapes]


def test_open_rows_that_turn_out_short(cpu):
    def build(g, x, column):
        return [x + column, g.transpose(x, (1, 0)), g.reduce("add", x, [1]), g.reduce("max", x, [0])]

    shapes = sizes("nm", (1100, 1), (1100, 2), (37, 3), (2, 2), (37, 6), (37, 7), (0, 1), (5, 0), (1, 1))
    agrees(build, ("n", "m"), ("n", 1), sizes=shapes, cpu=cpu)


@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_small_and_backward_strides_end_at_the_last_element(cpu, dtype):
    def build(g, x):
        return [x[step - 1 :: step] for step in (2, 3, 4, 5)] + [x[::-1]]

    agrees(build, np.arange(192).astype(dtype), cpu=cpu)


def test_a_reshape_that_must_copy_writes_straight_to_the_output():
    def build(g, x):
        rows, columns = x.shape
        return g.reshape(g.broadcast(x[None, :, None], (35, rows, 3, columns)), (35 * rows, 3 * columns))

    assert kinds(
        agrees(build, ("n", "m"), sizes=sizes("nm", (5, 30), (40, 1), (70, 200), (3, 0), (0, 3)))
    ) == ["Map"]


def test_thin_products_choose_by_their_real_sizes(cpu):
    def build(g, a, b):
        return [a @ b, g.move_axis(b, 1, 2) @ g.move_axis(a, 1, 2)]

    shapes = [
        (40, 1, 70, 1),
        (1, 3, 4500, 4),
        (2, 4, 37, 300),
        (1, 30, 9, 8),
        (2, 50, 20, 1),
        (2, 2, 0, 3),
        (1, 9, 9, 9),
    ]
    code = agrees(build, ("b", "n", "k"), ("b", "k", "m"), sizes=sizes("bnkm", *shapes), cpu=cpu)
    assert {"ThinProduct", "Product"} <= set(kinds(code))


def test_a_product_that_is_known_to_be_thin_packs_nothing():
    code = agrees(lambda g, a, b: a @ b, (3, 5000), (5000, 4), dtype=np.float16, tolerance=1e-3)
    assert kinds(code) == ["ThinProduct", "Reduction"]


IMAGES = sizes("hw", (9, 150), (12, 17), (10, 64))


@pytest.mark.parametrize(
    ("kernel", "geometry"),
    [
        ((3, 3), {"pad": 1}),
        ((2, 2), {"stride": 2}),
        ((3, 4), {"stride": 3, "dilation": 2, "pad": 2}),
        ((7, 6), {"stride": 5, "pad": 3}),
    ],
)
def test_windows_over_few_channels(cpu, kernel, geometry):
    def build(g, x):
        pools = [g.emit(Pool(combine, window(x, kernel, **geometry)), x) for combine in ("max", "add")]
        weights = [(normal(3, 2, *kernel), 1), (normal(4, 1, *kernel), 2)]
        return [*pools, *(conv(g, x, w, groups, **geometry) + 1 for w, groups in weights)]

    assert set(kinds(agrees(build, (2, 2, "h", "w"), sizes=IMAGES, cpu=cpu))) == {"Planar"}


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(
    ("taps", "geometry"), [(25, {}), (211, {"pad": 100}), (67, {"stride": 2, "dilation": 3, "pad": 9})]
)
def test_long_windows_are_pooled_in_parts(is_channels_last, taps, geometry):
    x = normal(1, 9, 700)
    x[0, 3, 350], x[0, 4, 20] = np.nan, np.inf

    def build(g, x):
        x = g.move_axis(x, 2, 1) if is_channels_last else x
        return [g.emit(Pool(combine, window(x, [taps], **geometry)), x) for combine in ("max", "add")]

    code = agrees(build, np.ascontiguousarray(x.swapaxes(1, 2)) if is_channels_last else x)
    assert kinds(code).count("Sliding" if is_channels_last else "Planar") >= 4


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
def test_large_windows_are_pooled_an_axis_at_a_time(dtype):
    x = (normal(1, 1, 6, 20, 70) * 20 - 40).astype(dtype)
    code = agrees(lambda g, x: g.emit(Pool("max", window(x, (3, 5, 5), pad=2)), x), x)
    assert kinds(code) == ["Planar"] * 3


def test_passes_of_a_pool_keep_their_layout_whatever_an_open_size_is_guessed_to_be():
    def build(g, x):
        x = x[..., nominal(x.shape[-1]) :]  # which leaves a size that is guessed to be 0
        return g.emit(Pool("max", window(x, (29, 3))), x)

    agrees(build, (1, 1, 100, "n"), sizes=[{"n": 260}])


def test_a_depthwise_multiplier_on_a_channels_last_image(cpu):
    def build(g, x):
        return conv(g, g.move_axis(x, 3, 1), normal(22, 1, 3, 3), 11, pad=1)

    assert "Sliding" in kinds(agrees(build, (1, "h", "w", 11), sizes=IMAGES, cpu=cpu))


@pytest.mark.parametrize("geometry", [{"pad": 1}, {"stride": 2, "dilation": 3, "pad": 7}])
def test_overlapping_windows_add_up(cpu, geometry):
    def build(g, image):
        taps = window(image, (2, 3), **geometry)
        shape = (2, *taps.kernel, *taps.output)
        values = g.apply("sin", g.cast(g.iota(dims.product(shape)), DType.FLOAT32))
        return g.emit(OverlapAdd(taps, image.shape[2:]), g.reshape(values, shape))

    agrees(build, (1, 1, "h", "w"), sizes=[*IMAGES, {"h": 2, "w": 2}], cpu=cpu)


def test_overlapping_truths_stay_true(cpu):
    taps = Window((3,), (1,), (1,), (0,), (40,))
    agrees(lambda g, x: g.emit(OverlapAdd(taps, (42,)), x), normal(2, 3, 40) > 0, cpu=cpu)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.uint32, np.int64, np.uint64])
def test_sorting_any_share_of_any_length(dtype):
    def build(g, x, count):
        return [g.emit(Sort(1, count.shape[0], descending), x) for descending in (False, True)]

    code, rng = compiled(module_of(build, (3, "n"), ("k",), dtype=dtype)), np.random.default_rng(0)
    for length, count in [(1, 1), (64, 64), (65, 65), (3000, 3000), (3000, 1), (3000, 40), (3000, 700)]:
        x = rng.integers(0, 256, (3, length * np.dtype(dtype).itemsize), np.uint8).view(dtype)
        x[1], x[2] = np.sort(x[1]), rng.choice(x[2, :5], length)
        for descending, actual in enumerate(run(code, x, np.zeros(count, dtype))):
            np.testing.assert_array_equal(actual, Sort(1, count, bool(descending)).evaluate(x))


def test_a_large_late_output_keeps_its_values_through_later_runs():
    program = graphkiln.compile(parse("(float[n] x, int64[1] r) => (float[m] y) { y = Tile(x, r) }"))
    rows = [normal(1000, seed=seed) for seed in range(4)]
    counts = 900, 700, 3, 9000
    results = [program.run({"x": x, "r": np.array([n])})["y"] for x, n in zip(rows, counts, strict=True)]
    assert [y.flags.owndata for y in results] == [False, False, True, False]
    del program
    for y, x, count in zip(results, rows, counts, strict=True):
        y += 1
        np.testing.assert_array_equal(y, np.tile(x, count) + 1)


def test_a_huge_output_reuses_memory_only_once_it_is_dropped():
    program = graphkiln.compile(
        parse("(float[1] x) => (float[m] y) { s = Constant<value_ints=[8000000]>() y = Expand(x, s) }")
    )
    first, second = (program.run({"x": np.float32([n])})["y"] for n in (1, 2))
    view, address = first[-5:], second.ctypes.data
    del first, second
    third = program.run({"x": np.float32([3])})["y"]
    assert third.ctypes.data == address
    assert (view.tolist(), third.min(), third.max()) == ([1] * 5, 3, 3)


@pytest.mark.parametrize("dtype", [DType.INT32, DType.INT64, DType.UINT8, DType.UINT64])
def test_ordinary_floats_truncate_alike_beside_wild_ones(cpu, dtype):
    x = np.tile(np.float32([0, -0.9, 1.9, -300.5, 2**31 - 128, -(2**31) + 128, 77, 256]), (8, 4))
    x[1:, 20] = [np.nan, np.inf, -np.inf, 2**31, -(2**31), 1e12, -1e30]
    agrees(lambda g, x: g.cast(x, dtype), x, cpu=cpu)
