"""Floats times narrow weights are right on every machine description."""

import ml_dtypes
import numpy as np
import pytest

from graphkiln.frontends.onnx import read_model
from graphkiln.ir import DType, run_graph
from graphkiln.ops.quantisation import Dequantize
from graphkiln.runtime.options import Options
from graphkiln.runtime.processor import runnable_cpus
from graphkiln.targets import cpu as cpu_target
from graphkiln.targets.cpu.isa.machine import MACHINES
from tests.graphs import agrees, assert_close, compiled, kinds, module_of, normal, run
from tests.onnx_models import const, node_model
from tests.targets.cpu.test_integer_products import integers
from tests.targets.cpu.test_other_cpus import needs_qemu, run_on_arm


@pytest.fixture(params=[name for name in runnable_cpus() if name not in ("x86-64-v2", "x86-64-v4")])
def cpu(request):
    return request.param


@pytest.mark.parametrize(
    ("dtype", "depth", "block", "has_zeros"),
    [
        (ml_dtypes.int4, 96, 32, False),
        (ml_dtypes.uint4, 100, 16, True),
        (ml_dtypes.int4, 30, 7, True),
        (np.int8, 600, 256, False),
        (np.uint8, 200, 200, True),
        (np.int8, 33, 33, False),
    ],
)
def test_weights_stay_narrow(cpu, dtype, depth, block, has_zeros):
    weights, blocks = integers(dtype, depth, 128), -(-depth // block)
    zeros = integers(dtype, blocks, 128) if has_zeros else np.zeros((1, 1), dtype)

    def build(g, x):
        parts = map(g.constant, (weights, normal(blocks, 128), zeros))
        op = Dequantize(DType.FLOAT32, 0, block if blocks > 1 else 1)
        return x @ g.emit(op, *parts)

    code = agrees(build, (1, "rows", depth), sizes=[{"rows": n} for n in (1, 3, 8)], cpu=cpu)
    assert code.artifact.weights.nbytes < 3 * weights.size
    assert set(kinds(code)) <= {"Product", "Map"}
    assert kinds(code).count("Map") == 2 * (depth in (100, 30, 600, 200))  # to pad the input


def large_layer(dtype, block, has_zeros, depth=4224, columns=130):
    weights, blocks = integers(dtype, depth, columns), depth // block
    zeros = integers(dtype, blocks, columns) if has_zeros else np.zeros((1, 1), dtype)
    op = Dequantize(DType.FLOAT32, 0, block if blocks > 1 else 1)
    return lambda g, x: x @ g.emit(op, *map(g.constant, (weights, normal(blocks, columns), zeros)))


LARGE_LAYERS = [
    (ml_dtypes.int4, 32, False),
    (ml_dtypes.uint4, 16, True),
    (np.int8, 4224, False),
    (np.uint8, 48, True),
]


@pytest.mark.parametrize(("dtype", "block", "has_zeros"), LARGE_LAYERS)
def test_a_lone_row_in_digits_is_as_accurate_as_floats(cpu, dtype, block, has_zeros):
    module = module_of(large_layer(dtype, block, has_zeros), ("m", 4224))
    code, x, machine = compiled(module, cpu=cpu), normal(1, 4224), MACHINES[cpu]
    in_digits = machine.dot_bytes or "avx2" in machine.features
    assert ("Digits" in kinds(code)) == bool(in_digits)
    special = [np.where(np.arange(4224) == 77, value, x).astype("f") for value in (np.inf, np.nan, 1e4)]
    just_below_two = np.full_like(x, np.nextafter(np.float32(2), 0))
    for row in [
        x,
        x * (np.arange(4224) > 99),
        x * 1e-34,
        x * 1e31,
        just_below_two,
        normal(3, 4224),
        *special,
    ]:
        assert_close(run(code, row)[0], run_graph(module.graph, [row])[0], 4e-6)


@pytest.mark.parametrize(("dtype", "block", "has_zeros"), LARGE_LAYERS)
def test_a_lone_row_keeps_14_bits_when_fast(cpu, dtype, block, has_zeros):
    build, just_below_two = large_layer(dtype, block, has_zeros), np.nextafter(np.float32(2), 0)
    for row in normal(1, 4224), np.full((1, 4224), just_below_two), np.full((1, 4224), -just_below_two):
        agrees(build, row, tolerance=2e-4, cpu=cpu, precision="fast")


@pytest.mark.parametrize(("dtype", "block", "has_zeros"), LARGE_LAYERS[1:3])
def test_layers_side_by_side_share_a_kernel_or_at_least_their_digits(dtype, block, has_zeros):
    def build(g, x):
        a, b, c = (large_layer(dtype, block, has_zeros, columns=n)(g, x) for n in (260, 270, 280))
        return g.reduce("max", a, [1]), g.reduce("max", b, [1]), g.apply("tanh", c / 1e4)

    code = agrees(build, ("m", 4224), sizes=[{"m": 1}, {"m": 7}])
    assert kinds(code).count("Product") == 2
    assert kinds(code).count("Digits") <= 1


@needs_qemu
@pytest.mark.parametrize(("dtype", "block", "has_zeros"), LARGE_LAYERS[1:3])
def test_digits_on_arm(dtype, block, has_zeros, tmp_path):
    x = normal(1, 4224)
    module = module_of(large_layer(dtype, block, has_zeros), x)
    (expected,) = run_graph(module.graph, [x])
    assert_close(run_on_arm(module, "armv8.2-a-dotprod", x, expected, tmp_path), expected, 4e-6)


@pytest.mark.skipif("x86-64-v3" not in runnable_cpus(), reason="needs a CPU on which int16 is quicker")
@pytest.mark.parametrize(("dtype", "block", "has_zeros"), LARGE_LAYERS)
def test_many_rows_widen_narrow_weights_to_int16_when_asked(dtype, block, has_zeros):
    sizes = [{"m": m} for m in (1, 4, 5, 20)]
    build = large_layer(dtype, block, has_zeros)
    code = agrees(build, ("m", 4224), sizes=sizes, tolerance=1e-3, cpu="x86-64-v3", precision="fast")
    assert "ConvertRows" in kinds(code)
    assert code.artifact.weights.nbytes < 2 * 4224 * 130


@pytest.mark.parametrize("level", range(5))
def test_a_model_may_itself_allow_its_rows_to_be_rounded(level):
    operands = [normal(9, 256), const(integers(np.uint8, 128, 8, 16)), const(normal(1024))]
    attributes = {"K": 256, "N": 128, "block_size": 32, "accuracy_level": level}
    model, _ = node_model("MatMulNBits", operands, domain="com.microsoft", **attributes)
    graph = cpu_target.prepare(read_model(model, None).lower().graph)
    kernels = cpu_target.write_program(graph, Options(cpu="x86-64-v4-vnni")).kernels
    assert ("ConvertRows" in [kernel.kind for kernel in kernels]) == (level >= 2)


def in_bytes(dtype, block, has_zeros, depth):
    """A layer that may round its rows to bytes, and a function that rounds them so."""
    blocks = -(-depth // block)
    zeros = integers(dtype, blocks, 70) if has_zeros else np.zeros((1, 1), dtype)
    parts = integers(dtype, depth, 70), normal(blocks, 70), zeros
    op = Dequantize(DType.FLOAT32, 0, block, operand_bits=8)

    def rounded(x):
        pieces = np.pad(x, [(0, 0), (0, -depth % block)]).reshape(len(x), blocks, block)
        steps = np.maximum(abs(pieces).max(-1, keepdims=True), 1e-30) / np.float32(127)
        return (np.rint(pieces * (1 / steps)) * steps).reshape(len(x), -1)[:, :depth]

    return (lambda g, x: x @ g.emit(op, *map(g.constant, parts))), rounded


@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros", "depth"),
    [(ml_dtypes.int4, 32, False, 4100), (ml_dtypes.uint4, 128, True, 256), (np.uint8, 16, True, 96)],
)
def test_rows_are_rounded_to_bytes_where_the_model_allows_it(cpu, dtype, block, has_zeros, depth):
    machine = MACHINES[cpu]
    if not (machine.dot_bytes or ("avx2" in machine.features and DType.of(dtype).bits == 4)):
        pytest.skip("it has no byte instruction for these weights")
    build, rounded = in_bytes(dtype, block, has_zeros, depth)
    module, x = module_of(build, ("m", depth)), normal(11, depth)
    x[2], x[3], x[4] = 0, -5, x[4] * 1e20
    code = compiled(module, cpu=cpu)
    (y,), (expected,) = run(code, x), run_graph(module.graph, [rounded(x)])
    for row in range(len(x)):
        assert_close(y[row], expected[row])
    np.testing.assert_array_equal(run(code, x[6:7])[0], y[6:7])
    x[5, 7] = np.nan
    np.testing.assert_array_equal(run(code, x)[0], np.where(np.arange(11)[:, None] == 5, np.nan, y))


@needs_qemu
@pytest.mark.parametrize("dtype", [ml_dtypes.uint4, np.uint8])
def test_rows_of_bytes_on_arm(dtype, tmp_path):
    (build, rounded), x = in_bytes(dtype, 32, True, 96), normal(7, 96)
    module = module_of(build, x)
    (expected,) = run_graph(module.graph, [rounded(x)])
    assert_close(run_on_arm(module, "armv8.2-a-dotprod", x, expected, tmp_path), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_large_half_precision_weights_give_the_same_bits_widened_or_not(dtype):
    weights, x = normal(1500, 200, dtype=dtype), normal(15, 1500)
    code = agrees(
        lambda g, x: g.matmul(x, g.constant(weights), DType.FLOAT32), ("m", 1500), sizes=[{"m": 15}]
    )
    np.testing.assert_array_equal(run(code, x[:2])[0], run(code, x)[0][:2])


def test_a_zero_point_may_be_a_fraction(cpu):
    parts = integers(ml_dtypes.uint4, 64, 20), normal(2, 20), np.full((2, 20), 7.3, np.float32)
    op = Dequantize(DType.FLOAT32, 0, 32)
    agrees(
        lambda g, x: x @ g.emit(op, *map(g.constant, parts)), ("m", 64), sizes=[{"m": 1}, {"m": 7}], cpu=cpu
    )


def test_a_row_gets_the_same_bits_from_narrow_and_from_widened_weights(cpu):
    parts = integers(ml_dtypes.int4, 2080, 70), normal(65, 70), np.zeros((1, 1), ml_dtypes.int4)
    op, x = Dequantize(DType.FLOAT32, 0, 32), normal(15, 2080)
    code = compiled(module_of(lambda g, x: x @ g.emit(op, *map(g.constant, parts)), ("m", 2080)), cpu=cpu)
    np.testing.assert_array_equal(run(code, x[:2])[0], run(code, x)[0][:2])


def test_long_blocked_columns_are_summed_in_slabs(cpu):
    weights, scales = integers(ml_dtypes.int4, 32768, 64), normal(1024, 64)
    parts = weights, scales, np.zeros((1, 1), weights.dtype)
    agrees(
        lambda g, x: x @ g.emit(Dequantize(DType.FLOAT32, 0, 32), *map(g.constant, parts)),
        (7, 32768),
        cpu=cpu,
    )
