"""Floats of 8 bits or fewer, and their products."""

import numpy as np
import pytest

import graphkiln
from graphkiln.ir import DType
from graphkiln.runtime.options import Options
from graphkiln.targets.gpu import device_schedules
from graphkiln.targets.gpu.float8 import for_matrix_units
from graphkiln.targets.gpu.kernels.product import Product
from graphkiln.targets.gpu.machine import ARCHITECTURES, Machine
from graphkiln.targets.gpu.small_floats import SMALL_FLOATS
from tests.graphs import run
from tests.onnx_models import model, node, random, tensor
from tests.targets.gpu.cases import CASES
from tests.targets.gpu.harness import Case, compiled, torch

TYPES = sorted(SMALL_FLOATS, key=str)


def every_code(dtype):
    return np.arange(2**dtype.bits, dtype=np.uint8).view(dtype.numpy)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_code_is_read_exactly(dtype):
    codes = every_code(dtype)
    (values,) = run(compiled(Case(lambda g, x: g.cast(x, DType.FLOAT32), [codes]).module), codes)
    expected = codes.astype(np.float32)
    np.testing.assert_array_equal(values, expected)
    assert (np.signbit(values) == np.signbit(expected))[expected == expected].all()


@pytest.mark.parametrize("source", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_ties_and_their_neighbours_round_as_on_the_cpu(dtype, source):
    exact = every_code(dtype).astype(np.float64)
    exact = np.unique(exact[np.isfinite(exact)])
    beyond = [1.5 * exact[-1] - 0.5 * exact[-2], 65000, np.inf, np.nan, -0.0]
    ties = np.array([*exact, *(exact[1:] + exact[:-1]) / 2, *beyond], source)
    x = np.concatenate([ties, -ties, *(np.nextafter(ties, source(end)) for end in (np.inf, -np.inf))])
    x = x[x == x] if dtype.bits < 8 else x  # those have no NaN
    cpu = pytest.importorskip("graphkiln.targets.cpu")  # the gpu target's tests do without llvmlite
    module = Case(lambda g, x: [g.cast(x, dtype), g.cast(g.cast(x, dtype), DType.FLOAT32) * 2], [x]).module
    on_cpu = cpu.build(module, Options("cpu"))
    for actual, expected in zip(run(compiled(module), x), run(on_cpu, x), strict=True):
        np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("architecture", "types"),
    [
        ("sm_90", "float8_e4m3fn float8_e4m3fn"),
        ("gfx942", "float8_e4m3fnuz float8_e4m3fnuz"),
        ("sm_80", "float16 float8_e4m3fn"),
    ],
)
@pytest.mark.parametrize("name", ["float8 layer", "float8 convolution"])
def test_a_product_has_the_types_that_the_matrix_units_take(name, architecture, types, monkeypatch):
    machine = ARCHITECTURES[architecture]
    (schedule,) = device_schedules(CASES[name].module, machine)
    (product,) = (step for step in schedule.steps if isinstance(step.routine, Product))
    assert [str(x.dtype) for x in product.operands[:2]] == types.split()
    monkeypatch.setattr(
        "graphkiln.targets.gpu.for_matrix_units", lambda graph, _: for_matrix_units(graph, machine)
    )
    if architecture == "sm_90" and not torch.cuda.is_available():  # the interpreter has only NVIDIA's types
        monkeypatch.setattr(Machine, "float8_types", machine.float8_types)
    CASES[name].check()


def test_a_device_tensor_of_float8_keeps_its_bits():
    proto = model([node("Transpose", "x", "y")], {"x": every_code(DType.FLOAT8_E5M2).reshape(8, 32)}, ["y"])
    x = torch.arange(256).to("cuda" if torch.cuda.is_available() else "cpu", torch.uint8).view(8, 32)
    y = graphkiln.compile(proto, target="gpu").run({"x": x.view(torch.float8_e5m2)})["y"]
    assert y.dtype is torch.float8_e5m2 and torch.equal(y.view(torch.uint8), x.T)


@pytest.mark.parametrize("calibrates", [False, True])
def test_a_quantised_model_runs_on_the_device(calibrates):
    nodes = [node("Conv", "x k", "c"), node("Relu", "c", "r"), node("MatMul", "r w", "y")]
    inputs, weights = {"x": tensor("f", ["n", 8, 4, 32])}, {"k": random(8, 8, 1, 1), "w": random(32, 20)}
    feeds = {"x": random(2, 8, 4, 32)}
    proto = graphkiln.quantize(
        model(nodes, inputs, ["y"], weights), "float8", [feeds] if calibrates else None
    )
    program = graphkiln.compile(proto, target="gpu")
    actual, expected = (x.run(feeds)["y"] for x in (program, graphkiln.compile(proto, target="ref")))
    assert not program.fallbacks
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
