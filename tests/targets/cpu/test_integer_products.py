"""Integer products are exact on every machine description."""

import dataclasses
import functools

import ml_dtypes
import numpy as np
import pytest

from graphkiln.ir import DType, run_graph
from graphkiln.ops.quantisation import IntegerConv
from graphkiln.runtime.options import Options
from graphkiln.runtime.processor import runnable_cpus
from graphkiln.targets import cpu as cpu_target
from graphkiln.targets.cpu.emit import Val
from graphkiln.targets.cpu.isa.machine import MACHINES
from graphkiln.targets.cpu.isa.microkernels.byte_dot import ByteDot
from graphkiln.targets.cpu.toolchain.llvm import compile_assembly
from tests.graphs import agrees, compiled, module_of, run
from tests.targets.cpu.test_other_cpus import needs_qemu, run_on_arm
from tests.targets.cpu.test_products import window

DEPTH = 4099
DOT_MACHINES = [machine for machine in MACHINES.values() if machine.dot_bytes]


@pytest.fixture(params=[name for name in runnable_cpus() if name not in ("x86-64-v2", "x86-64-v4")])
def cpu(request):
    return request.param


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def extreme_product(dtype):
    """A module, its input and its result. Any two neighbouring products overflow an int16."""
    limits = np.iinfo(dtype)
    x = np.resize(np.array([limits.max, limits.min, limits.max], dtype), (DEPTH, 3)).T.repeat(3, 0).copy()
    weights = np.resize(np.array([-128, 127], np.int8), (DEPTH, 70))
    module = module_of(lambda g, x: g.matmul(x, g.constant(weights), DType.INT32), x)
    return module, x, x.astype(np.int64) @ weights.astype(np.int64)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", MACHINES)
def test_extreme_values_give_exact_sums(name, dtype, tmp_path):
    module, x, expected = extreme_product(dtype)
    assert expected[0, 0] == np.iinfo(dtype).max * -128 * DEPTH
    if name in runnable_cpus():
        (actual,) = run(compiled(module, cpu=name), x)
    elif MACHINES[name].architecture == "aarch64" and not needs_qemu.args[0]:
        actual = run_on_arm(module, name, x, expected.astype(np.int32), tmp_path)
    else:
        pytest.skip("neither this CPU nor QEMU runs it")
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("machine", DOT_MACHINES, ids=lambda machine: machine.name)
def test_extreme_values_with_the_byte_dot_emulated(machine, dtype, monkeypatch):
    def emulated(self, total, left, right):
        products = left.bits_as(machine.dot_bytes).to(DType.INT32) * right.bits_as(DType.INT8).to(DType.INT32)
        parts = (products.shuffle(range(first, products.lanes, 4)) for first in range(4))
        return functools.reduce(Val.__add__, parts, total)

    host = runnable_cpus()[0]
    monkeypatch.setattr(ByteDot, "add", emulated)
    monkeypatch.setitem(MACHINES, host, dataclasses.replace(MACHINES[host], dot_bytes=machine.dot_bytes))
    module, x, expected = extreme_product(dtype)
    np.testing.assert_array_equal(run(compiled(module, cpu=host), x)[0], expected)


@pytest.mark.parametrize("name", MACHINES)
def test_each_machine_uses_its_dot_instruction(name):
    instructions = {"x86-64-v4-vnni": "vpdpbusd", "armv8.2-a-dotprod": "sdot", "armv8-a": "smlal"}
    instructions |= {"x86-64-v3-vnni": "vpdpbusd", "armv8.6-a-i8mm": "sdot"}
    graph = cpu_target.prepare(extreme_product(np.uint8)[0].graph)
    assembly = compile_assembly(cpu_target.write_program(graph, Options(cpu=name)).unit, "linux")
    assert instructions.get(name, "pmaddwd") in assembly
    assert "pmaddubsw" not in assembly


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("pair", [(64, 64), (-128, 0), (127, -128), (64, 65), (-128, -1)])
def test_the_saturating_instruction_is_used_only_if_the_weights_cannot_saturate_it(name, pair):
    x, weights = np.full((7, 64), 255, np.uint8), np.ones((64, 40), np.int8)
    weights[10:12, 33] = pair
    module = module_of(lambda g, x: g.matmul(x, g.constant(weights), DType.INT32), x)
    unit = cpu_target.write_program(cpu_target.prepare(module.graph), Options(cpu=name)).unit
    assert ("pmaddubsw" in compile_assembly(unit, "linux")) == (abs(sum(pair)) <= 128)
    if name in runnable_cpus():
        np.testing.assert_array_equal(run(compiled(module, cpu=name), x)[0], x.astype(np.int32) @ weights)


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.uint8), (np.int16, np.int16)])
def test_matmul_with_constant_and_computed_weights(cpu, left, right):
    def build(g, a, b):
        constant = g.constant(integers(right, 2, 37, 70))
        return [g.matmul(a, weights, DType.INT32) for weights in (b, constant)]

    agrees(build, integers(left, 2, 7, 37), integers(right, 2, 37, 19), cpu=cpu)


def test_matmul_of_open_sizes(cpu):
    module = module_of(lambda g, a, b: g.matmul(a, b, DType.INT32), ("m", "k"), ("k", "n"), dtype=np.int8)
    code = compiled(module, cpu=cpu)
    for m, k, n in [(1, 1, 1), (7, 33, 70), (3, 0, 2), (13, 8, 5)]:
        a, b = integers(np.int8, m, k), integers(np.int8, k, n)
        np.testing.assert_array_equal(run(code, a, b)[0], a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize(
    ("dtype", "depth", "groups", "weights_type"),
    [
        (np.uint8, 3, 1, np.int8),
        (np.int8, 16, 1, np.int8),
        (np.uint8, 13, 1, np.int16),
        (np.uint8, 8, 2, np.int8),
        (np.int8, 1, 10, np.int8),
        (np.uint8, 2, 5, np.int8),
        (np.uint8, 3, 2, np.int8),
        (np.uint8, 1, 10, np.int16),
    ],
)
@pytest.mark.parametrize("divisor", [1, 2])  # halved weights suit another instruction
def test_convolution_pads_with_its_zero_point(cpu, dtype, depth, groups, weights_type, divisor):
    weights = integers(np.int8, 10, depth, 3, 3).astype(weights_type) * weights_type().itemsize // divisor

    def build(g, x, given_zero):
        op = IntegerConv(window(x, (3, 3), stride=2, pad=1), groups)
        return [g.emit(op, x, g.constant(weights), zero) for zero in (given_zero, g.constant(dtype(77)))]

    agrees(build, integers(dtype, 2, depth * groups, 9, 8), np.array(101, dtype), cpu=cpu)


@pytest.mark.parametrize(
    ("depth", "kernel", "geometry"),
    [
        (3, (7, 7), {"stride": 2, "pad": 3}),
        (3, (2, 2), {"stride": 4}),
        (1, (5,), {}),
        (6, (2, 1, 3), {"pad": 1}),
        (3, (3, 3), {"dilation": 2, "pad": 1}),
        (8, (3, 3), {"dilation": 3, "pad": 8}),  # some windows hold only padding
        (8, (1, 3), {"pad": 2}),
        (1200, (3, 3), {"pad": 1}),  # in several slabs
    ],
)
def test_convolution_of_open_sizes_whose_padding_is_zero(cpu, depth, kernel, geometry):
    def build(g, x):
        weights = g.constant(integers(np.int8, 64, depth, *kernel))
        return g.emit(IntegerConv(window(x, kernel, **geometry), 1), x, weights, g.constant(np.uint8(0)))

    module = module_of(build, ("n", depth, *"dhw"[: len(kernel)]), dtype=np.uint8)
    code = compiled(module, cpu=cpu)
    for batch, side in [(3, 5), (1, 7), (2, 12)]:
        x = integers(np.uint8, batch, depth, *[side] * len(kernel))
        np.testing.assert_array_equal(run(code, x)[0], run_graph(module.graph, [x])[0])


@needs_qemu
@pytest.mark.parametrize("convolves", [False, True])
def test_the_matrix_instruction_of_arm(convolves, tmp_path):
    def build(g, x):
        if not convolves:
            return g.matmul(x, g.constant(integers(np.int8, 20000, 37)), DType.INT32)
        weights = g.constant(integers(np.int8, 32, 16, 3, 3))
        return g.emit(IntegerConv(window(x, (3, 3), pad=1), 1), x, weights, g.constant(np.uint8(7)))

    x = integers(np.uint8, *((1, 16, 5, 7) if convolves else (9, 20000)))
    module = module_of(build, x)
    unit = cpu_target.write_program(cpu_target.prepare(module.graph), Options(cpu="armv8.6-a-i8mm")).unit
    assert "smmla" in compile_assembly(unit, "linux")
    (expected,) = run_graph(module.graph, [x])
    np.testing.assert_array_equal(run_on_arm(module, "armv8.6-a-i8mm", x, expected, tmp_path), expected)


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT4, DType.UINT16])
def test_a_clipped_float_converts_like_any_other(cpu, dtype):
    x = np.array([np.nan, np.inf, -np.inf, -1e9, 1e9, -3.7, 3.7, 200.5, 40000], np.float32)
    agrees(lambda g, x: g.cast(g.cast(g.clip(x, *dtype.extremes), dtype), DType.INT32), x, cpu=cpu)
