import numpy as np
import pytest

from graphkiln.ir import DType, dims
from graphkiln.ops import Conv, ConvTranspose, Pool, Window
from graphkiln.runtime.options import Options
from graphkiln.schedule.steps import Map
from graphkiln.targets.cpu import prepare, write_program
from graphkiln.targets.cpu.isa.machine import MACHINES
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.writer import THREADS
from tests.graphs import agrees, assert_close, compiled, kinds, module_of, normal, run


def window(x, kernel, stride=1, dilation=1, pad=0):
    rank = len(kernel)
    sizes = zip(x.shape[2:], kernel, strict=True)
    output = tuple((size + 2 * pad - (taps - 1) * dilation - 1) // stride + 1 for size, taps in sizes)
    return Window(tuple(kernel), (stride,) * rank, (dilation,) * rank, (pad,) * rank, output)


def conv(g, x, weights, groups=1, **geometry):
    weights = g.constant(weights) if isinstance(weights, np.ndarray) else weights
    return g.emit(Conv(window(x, weights.shape[2:], **geometry), groups, x.dtype), x, weights)


@pytest.mark.parametrize(("depth", "columns"), [(1, 2), (37, 83), (2500, 128)])
def test_matmul_with_bias_and_activation_is_one_kernel_for_any_number_of_rows(cpu, depth, columns):
    def build(g, x):
        return g.apply("max", x @ g.constant(normal(depth, columns)) + normal(columns), 0)

    code = agrees(build, ("m", depth), sizes=[{"m": m} for m in (0, 1, 2, 3, 4, 5, 6, 7, 50, 301)], cpu=cpu)
    assert kinds(code) == ["Product"]


def test_matmul_of_two_inputs_with_every_size_open(cpu):
    shapes = [(2, 7, 5, 9), (1, 1, 70, 1), (3, 13, 1500, 65), (2, 4, 0, 3), (2, 3, 4, 0), (1, 9, 8, 128)]
    sizes = [dict(zip("bmkn", shape, strict=True)) for shape in shapes]
    agrees(lambda g, a, b: a @ g.move_axis(b, 1, 2), ("b", "m", "k"), ("b", "n", "k"), sizes=sizes, cpu=cpu)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 1, 5, 7), (1, 3, 7, 20)),
        ((9, 40), (40,)),
        ((40,), (40, 33)),
        ((3, 1, 8), (3, 8, 5)),
        ((8,), (8,)),
    ],
)
def test_matmul_broadcasts_and_takes_vectors(left, right):
    agrees(lambda g, a, b: [a @ b, a @ g.constant(normal(*right))], left, right)


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_matmul_of_other_floats(cpu, dtype):
    weights, tolerance = normal(50, 21, dtype=dtype), {np.float64: 1e-14, np.float16: 1e-3}[dtype]
    agrees(lambda g, x: x @ g.constant(weights), (11, 50), dtype=dtype, tolerance=tolerance, cpu=cpu)


def test_integer_matmul_is_exact(cpu):
    x, weights = np.full((7, 5000), 255, np.uint8), np.full((5000, 19), -128, np.int8)
    agrees(lambda g, x: g.matmul(x, g.constant(weights), DType.INT32), x, cpu=cpu)


def test_flattening_a_convolution_into_a_matmul_copies_nothing():
    def build(g, x):
        y = conv(g, x, normal(16, 8, 1, 1))
        return g.reshape(y, (x.shape[0], 16 * 3 * 5)) @ g.constant(normal(240, 10))

    assert kinds(agrees(build, ("n", 8, 3, 5), sizes=[{"n": 3}])) == ["Map", "Product", "Product"]


IMAGES = [{"n": 1, "h": 9, "w": 14}, {"n": 3, "h": 21, "w": 8}, {"n": 0, "h": 8, "w": 8}]


@pytest.mark.parametrize(
    ("channels", "weights", "options", "kind"),
    [
        (3, (20, 3, 7, 7), {"stride": 2, "pad": 3}, "Product"),
        (24, (40, 24, 3, 3), {"stride": 2, "pad": 1}, "Product"),
        (24, (40, 24, 3, 2), {"dilation": 2, "pad": 2}, "Product"),
        (300, (64, 300, 3, 3), {"stride": 2, "pad": 1}, "Product"),
        (16, (32, 16, 1, 1), {"stride": 2}, "Product"),
        (16, (32, 16, 1, 1), {"pad": 1}, "Product"),
        (24, (18, 8, 3, 3), {"groups": 3, "pad": 1}, "Product"),
        (40, (70, 40, 3, 3), {"pad": 1}, "Winograd"),
        (32, (32, 32, 3, 3), {}, "Winograd"),
        (35, (35, 1, 3, 3), {"groups": 35, "pad": 1}, "Sliding"),
        (32, (32, 1, 5, 5), {"groups": 32, "stride": 2, "pad": 2}, "Sliding"),
        (22, (22, 2, 3, 3), {"groups": 11, "stride": 2, "dilation": 2, "pad": 2}, "Sliding"),
        (8, (8, 1, 1, 40), {"groups": 8, "pad": 20}, "Sliding"),
        (8, (8, 1, 7, 7), {"groups": 8, "pad": 3}, "Sliding"),
    ],
)
def test_convolution_at_any_image_size(cpu, channels, weights, options, kind):
    def build(g, x):
        return conv(g, x, normal(*weights), **options) + normal(weights[0], 1, 1)

    found = kinds(agrees(build, ("n", channels, "h", "w"), sizes=IMAGES, cpu=cpu))
    if kind == "Sliding" and "Planar" in found:  # it reads the planes in place; after a layer there are none
        found = kinds(
            agrees(
                lambda g, x: build(g, g.move_axis(x, -1, 1)), ("n", "h", "w", channels), sizes=IMAGES, cpu=cpu
            )
        )
    assert kind in found


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
@pytest.mark.parametrize("stride", [1, 2])
def test_groups_that_each_fill_a_vector_slide(cpu, stride, dtype):
    width = MACHINES[cpu].lanes(DType.of(dtype))

    def build(g, x):
        return conv(
            g, g.move_axis(x, -1, 1), normal(3 * width, width, 3, 3, dtype=dtype), 3, stride=stride, pad=1
        )

    code = agrees(build, ("n", "h", "w", 3 * width), sizes=IMAGES, dtype=dtype, tolerance=1e-3, cpu=cpu)
    assert "Sliding" in kinds(code)


@pytest.mark.parametrize("weights_type", [np.float32, np.float16])
def test_three_vectors_of_columns_are_one_panel(cpu, weights_type):
    columns = 3 * MACHINES[cpu].lanes() - 1
    assert Microkernel.on(MACHINES[cpu], DType.FLOAT32, columns).vectors == 3

    def build(g, x):
        matrix = g.constant(normal(2000, columns, dtype=weights_type))
        return g.matmul(g.reshape(x, (x.shape[0], 2000)), matrix, DType.FLOAT32), conv(
            g, x, normal(columns, 40, 3, 3), pad=1
        )

    agrees(build, ("n", 40, 5, 10), sizes=[{"n": n} for n in (1, 4, 5, 11)], cpu=cpu)


@pytest.mark.parametrize(("taps", "dilation", "outputs"), [(3, 1, 128), (7, 3, 150), (11, 2, 128)])
def test_winograd_along_a_line(cpu, taps, dilation, outputs):
    def build(g, x):
        weights = normal(outputs, 64, taps)
        return conv(g, x, weights, dilation=dilation, pad=taps // 2 * dilation) + normal(outputs, 1)

    sizes = [{"n": 1, "length": 1}, {"n": 3, "length": 37}, {"n": 1, "length": 200}, {"n": 0, "length": 5}]
    assert "Winograd" in kinds(agrees(build, ("n", 64, "length"), sizes=sizes, cpu=cpu))


@pytest.mark.parametrize(("channels", "transforms"), [(64, True), (272, False)])
def test_narrow_weights_are_transformed_only_if_they_stay_small(channels, transforms):
    def build(g, x):
        weights = g.constant(normal(channels, channels, 3, 3, dtype=np.float16))
        return g.emit(Conv(window(x, (3, 3), pad=1), 1, DType.FLOAT32), x, weights)

    assert ("Winograd" in kinds(agrees(build, (1, channels, 16, 16)))) == transforms


def test_winograd_takes_small_tiles_for_small_images_and_can_be_turned_off():
    def build(g, x):
        return conv(g, x, normal(128, 128, 3, 3), pad=1)

    for side in (6, 7):  # large tiles would be outside the tolerance
        assert "Winograd" in kinds(agrees(build, (1, 128, side, side), tolerance=2e-6))
    assert "Winograd" not in kinds(agrees(build, (1, 128, 24, 24), tolerance=2e-6, winograd=False))


@pytest.mark.parametrize("space", [(30,), (5, 6, 7)])
@pytest.mark.parametrize("groups", [1, 12])
def test_convolution_in_one_and_three_dimensions_with_weights_as_inputs(space, groups):
    weights = (12, 12 // groups, *(3,) * len(space))
    agrees(lambda g, x, w: conv(g, x, w, groups, stride=2, pad=1), (2, 12, *space), weights)


def test_transposed_convolution():
    def build(g, x):
        geometry = Window((4, 3), (2, 2), (1, 1), (1, 0), (2 * x.shape[2], 2 * x.shape[3] + 1))
        return g.emit(ConvTranspose(geometry, 1), x, g.constant(normal(16, 24, 4, 3)))

    agrees(build, ("n", 16, "h", "w"), sizes=IMAGES)


def test_transposed_convolution_keeps_channels_last():
    def build(g, x):
        doubling = ConvTranspose(Window((2, 2), (2, 2), (1, 1), (0, 0), (10, 14)), 1)
        y = g.emit(doubling, x, g.constant(normal(16, 24, 2, 2)))
        return conv(g, g.apply("abs", y), normal(16, 24, 1, 1))

    graph = prepare(module_of(build, (3, 16, 5, 7)).graph)
    _, *between, _ = write_program(graph, Options()).written  # the input and the output are channels-first
    maps = [kernel for kernel in between if isinstance(kernel.routine, Map)]
    assert maps
    assert all(x.operands[0].order()[-1] == x.results[0].order()[-1] for x in maps)


@pytest.mark.parametrize("combine", ["add", "max"])
@pytest.mark.parametrize("kernel", [(3, 3), (2, 2), (6, 5)])
def test_pooling(cpu, combine, kernel):
    def build(g, x):
        return g.emit(Pool(combine, window(x, kernel, stride=2, pad=1)), x)

    agrees(build, ("n", 19, "h", "w"), sizes=IMAGES, cpu=cpu)


@pytest.mark.parametrize(
    ("side", "weights", "groups"),
    [(14, (256, 256, 3, 3), 1), (56, (64, 64, 3, 3), 1), (7, (512, 1024, 1, 1), 1), (7, (960, 1, 3, 3), 960)],
)
def test_one_small_image_has_work_for_64_cores(side, weights, groups):
    def build(g, x):
        return conv(g, x, normal(*weights), groups, pad=weights[-1] // 2)

    graph = module_of(build, (1, weights[1] * groups, side, side)).graph
    written = write_program(graph, Options(cpu="x86-64-v4")).written
    (work,) = (code.work for kernel, code in written.items() if not isinstance(kernel.routine, Map))
    assert dims.substitute(work.units, {THREADS: 64}) >= 49


@pytest.mark.parametrize("columns", [70, 450, 1000])
def test_a_lone_row_has_the_same_bits_however_its_panels_are_paired(cpu, columns):
    weights, x = normal(2101, columns), normal(1, 2101)
    module = module_of(lambda g, x: g.apply("max", x @ g.constant(weights), 0), ("m", 2101))
    alone, shared = (run(compiled(module, cpu=cpu, threads=n), x)[0] for n in (1, 3))
    np.testing.assert_array_equal(alone, shared)
    assert_close(alone, np.maximum(x @ weights, 0))


@pytest.mark.parametrize(
    ("shape", "kernel", "kind"),
    [
        (("n", 64, "h", 1), (5, 1), "Winograd"),
        (("n", 64, "h", "w"), (1, 3), "Winograd"),
        (("n", 64, 1, "h", "w"), (1, 3, 3), "Winograd"),
        (("n", 64, "h", "w"), (3, 1), "Product"),
    ],
)
def test_an_axis_that_the_window_ignores_does_not_rule_out_winograd(shape, kernel, kind):
    def build(g, x):
        return g.apply("max", conv(g, x, normal(48, 64, *kernel)) + normal(48, *[1] * len(kernel)), 0)

    assert kind in kinds(agrees(build, shape, sizes=IMAGES))
