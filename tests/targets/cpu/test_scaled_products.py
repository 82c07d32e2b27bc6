"""The two microkernels that scale their operands: paired float32, and the int16 of `precision="fast"`."""

import dataclasses
import re

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.options import Options
from graphkiln.runtime.processor import runnable_cpus
from graphkiln.schedule.steps import Kernel, flattened
from graphkiln.targets import cpu as cpu_target
from graphkiln.targets.cpu.isa.machine import MACHINES
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.isa.microkernels.paired import Paired
from graphkiln.targets.cpu.isa.microkernels.scaled_int16 import ScaledInt16
from graphkiln.targets.cpu.kernels.matmul.product import Product
from graphkiln.targets.cpu.toolchain.llvm import compile_assembly
from tests.graphs import agrees, compiled, module_of, normal, run
from tests.onnx_models import const, node_model
from tests.targets.cpu.test_attention import attend
from tests.targets.cpu.test_products import conv

# The bounds that docs/precision.md gives, as a share of the row's norm times the column's.
BOUNDS = {Paired: 5e-7, ScaledInt16: 1e-4}


@dataclasses.dataclass
class Way:
    kind: type
    options: dict

    def kinds(self, module, **options):
        graph = cpu_target.prepare(module.graph)
        steps = flattened(cpu_target.write_program(graph, Options(**self.options | options)).schedule.steps)
        routines = [step.routine for step in steps if isinstance(step, Kernel)]
        return {type(routine.microkernel) for routine in routines if hasattr(routine, "microkernel")}

    def multiplier(self, weights, **options):
        module = module_of(lambda g, x: x @ g.constant(weights), ("m", len(weights)))
        assert self.kinds(module) == {self.kind}
        code = compiled(module, **self.options | options)
        return lambda x: run(code, np.asarray(x, np.float32))[0]


@pytest.fixture
def addition_pipes(monkeypatch):
    for name in ("x86-64-v3", "x86-64-v4"):
        monkeypatch.setitem(MACHINES, name, dataclasses.replace(MACHINES[name], has_addition_pipes=True))


@pytest.fixture(params=["paired", "int16"])
def way(request, addition_pipes):
    quick = "x86-64-v4-vnni" if "x86-64-v4-vnni" in runnable_cpus() else "x86-64-v3"
    ways = {
        "paired": Way(Paired, {"cpu": "x86-64-v4"}),
        "int16": Way(ScaledInt16, {"cpu": quick, "precision": "fast"}),
    }
    if ways[request.param].options["cpu"] not in runnable_cpus():
        pytest.skip("this CPU lacks the instructions")
    return ways[request.param]


def adversarial_rows(depth):
    x = normal(12, depth)
    outliers = x[:3] * np.where(np.arange(depth) % 97 == 5, 1000, 1)
    magnitudes = x[:11] * 10.0 ** np.array([-30, -22, -19, -15, -8, 0, 8, 15, 19, 22, 30])[:, None]
    uneven = x[:2] * np.logspace(-6, 6, depth)
    return np.concatenate([x, abs(x[:3]), outliers, magnitudes, uneven, np.ones((1, depth))]).astype("f")


@pytest.mark.parametrize(("depth", "columns"), [(384, 256), (301, 270), (1700, 288)])
def test_errors_are_bounded_by_the_norms(way, depth, columns):
    weights = normal(depth, columns) * np.logspace(-4, 4, columns, dtype="f")
    aligned = weights.T[:3]  # the largest sums that there can be
    x = np.concatenate([adversarial_rows(depth), aligned, -aligned, np.eye(depth, dtype="f")[:4] * 3])
    exact = x.astype(float) @ weights.astype(float)
    norms = np.outer(np.linalg.norm(x.astype(float), axis=1), np.linalg.norm(weights.astype(float), axis=0))
    assert (abs(way.multiplier(weights)(x) - exact) / norms).max() < BOUNDS[way.kind]


def test_special_rows_stay_to_themselves_and_no_row_depends_on_its_place_or_the_threads(way):
    weights, x = normal(400, 256), normal(23, 400)
    weights[:, 9] = 0
    multiply = way.multiplier(weights, threads=2)
    clean = multiply(x)
    x[1], x[2, 7], x[8, 399], x[9, 0], x[16] = 0, np.nan, np.inf, -np.inf, np.eye(400)[33]
    special, y = [1, 2, 8, 9, 16], multiply(x)
    np.testing.assert_array_equal(np.delete(y, special, 0), np.delete(clean, special, 0))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y[special[:4]], x[special[:4]] @ weights)
    assert not clean[:, 9].any()
    if way.kind is Paired:
        np.testing.assert_array_equal(y[16], weights[33])
    alone = way.multiplier(weights, threads=1)
    for first, count in [(0, 23), (2, 2), (3, 3), (5, 4), (12, 11)]:
        np.testing.assert_array_equal(alone(x[first : first + count]), y[first : first + count])


@pytest.mark.parametrize(
    "weights",
    [
        np.eye(256, dtype="f"),
        np.round(normal(256, 256) * 9),
        normal(256, 256) * (normal(256, 256, seed=1) > 1),
        np.where(np.eye(256), np.inf, normal(256, 256)).astype("f"),
        normal(256, 256) * np.float32(1e30),
        normal(256, 16),
    ],
    ids=["identity", "counts", "sparse", "infinite", "huge", "thin"],
)
def test_weights_that_do_not_suit_scaling_stay_plain(way, weights):
    assert way.kinds(module_of(lambda g, x: x @ g.constant(weights), ("m", 256))) == {Microkernel}


@pytest.mark.parametrize("unit", [1e-6, 0])
def test_a_huge_input_with_tiny_weights_does_not_drown_the_others(way, unit):
    weights, x = normal(256, 256), normal(7, 256)
    weights[3:5] *= unit
    x[:, 3:5] *= 1e6
    tolerance = {Paired: 2e-6, ScaledInt16: 5e-4}[way.kind]
    agrees(lambda g, x: x @ g.constant(weights), x, tolerance=tolerance, **way.options)
    kinds = way.kinds(module_of(lambda g, x: x @ g.constant(weights), ("m", 256)))
    assert kinds == {Microkernel if way.kind is Paired else ScaledInt16}


@pytest.mark.parametrize(
    ("shape", "geometry"),
    [
        ((256, 272, 1, 1), {"stride": 2}),
        ((256, 260, 3, 3), {"stride": 2, "pad": 1}),
        ((256, 256, 3), {"stride": 2}),
        ((256, 256, 3, 3), {"pad": 1}),
        ((256, 96, 7), {"pad": 3}),
    ],
)
def test_convolutions(way, shape, geometry):
    def build(g, x):
        return g.apply(
            "max", conv(g, x, normal(*shape), **geometry) + normal(256, *[1] * (len(shape) - 2)), 0
        )

    axes, tolerance = ("n", shape[1], *"hw"[: len(shape) - 2]), {Paired: 3e-5, ScaledInt16: 6e-3}[way.kind]
    assert way.kinds(module_of(build, axes)) == {way.kind}
    agrees(
        build,
        axes,
        sizes=[{"n": 2, "h": 9, "w": 14}, {"n": 0, "h": 5, "w": 5}],
        tolerance=tolerance,
        **way.options,
    )


def test_a_chain_of_layers_in_bands(way):
    def build(g, x):
        return g.apply("tanh", x @ g.constant(normal(256, 256) / 16)) @ g.constant(normal(256, 64))

    tolerance = {Paired: 3e-6, ScaledInt16: 1e-3}[way.kind]
    agrees(build, ("m", 256), sizes=[{"m": 1}, {"m": 1003}], tolerance=tolerance, **way.options)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"cpu": "x86-64-v4"}, Paired),
        ({"cpu": "x86-64-v4", "winograd": False}, Microkernel),
        ({"cpu": "x86-64-v4-vnni"}, Microkernel),  # it stands for a CPU with no addition pipes
        ({"cpu": "x86-64-v3"}, Microkernel),
        ({"cpu": "x86-64-v4-vnni", "precision": "fast"}, ScaledInt16),
        ({"cpu": "armv8-a", "precision": "fast"}, Microkernel),
    ],
)
def test_the_choice_follows_the_cpu_and_the_options(addition_pipes, options, kind):
    module = module_of(lambda g, x: x @ g.constant(normal(256, 256)), ("m", 256))
    assert Way(kind, options).kinds(module) == {kind}


@pytest.mark.parametrize(
    ("options", "instruction", "count"),
    [
        ({"cpu": "x86-64-v4"}, "vfmadd", 40),
        ({"cpu": "x86-64-v4-vnni", "precision": "fast"}, "vpdpwssd", 24),
        ({"cpu": "x86-64-v3-vnni", "precision": "fast"}, "vpdpwssd", 24),
    ],
)
def test_the_inner_loop_keeps_its_sums_in_registers(addition_pipes, options, instruction, count):
    graph = module_of(lambda g, x: x @ g.constant(normal(768, 512)), (60, 768)).graph
    assembly = compile_assembly(cpu_target.write_program(graph, Options(**options)).unit, "linux")
    loops = re.findall(r"(?s)\n(\.LBB\w+):((?:(?!\.LBB).)*)\1\n", assembly)
    (loop,) = [body for _, body in loops if body.count(instruction) == count]
    assert not re.search(r"[yz]mm\d+.*%r[sb]p\)|%rsp.*[yz]mm\d", loop)
    assert not re.search(r"vmov\w+\s+%[yz]mm\d+, %[yz]mm", loop)


def test_the_products_around_the_first_attention_keep_float32():
    def build(g, x):
        for layer in range(3):
            q, k, v, out = (g.constant(normal(128, 128, seed=4 * layer + n) / 9) for n in range(4))
            x = x + attend(g, x @ q, x @ k, x @ v, lambda scores: scores / 11) @ out
        return x

    graph = cpu_target.prepare(module_of(build, ("n", 128)).graph)
    steps = cpu_target.write_program(graph, Options(cpu="x86-64-v3", precision="fast")).schedule.steps
    kinds = [
        type(x.routine.microkernel)
        for x in flattened(steps)
        if isinstance(getattr(x, "routine", None), Product)
    ]
    assert kinds == [Microkernel] * 2 + [ScaledInt16] * 4


@pytest.mark.parametrize("precision", ["half", None, 16, ["fast"]])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(graphkiln.GraphkilnError, match=r"precision .* full, fast"):
        graphkiln.compile(node_model("Neg", [normal(2)])[0], precision=precision)


@pytest.mark.skipif("x86-64-v3" not in runnable_cpus(), reason="needs a CPU on which int16 is quicker")
def test_precision_is_part_of_the_cache_key_and_of_a_saved_file(tmp_path):
    model, feeds = node_model("MatMul", [normal(7, 256), const(normal(256, 128))])
    full, fast = (
        graphkiln.compile(model.SerializeToString(), cpu="x86-64-v3", precision=x) for x in ("full", "fast")
    )
    assert 1e-5 < abs(full.run(feeds)["y0"] - fast.run(feeds)["y0"]).max() < 0.05
    fast.save(tmp_path / "fast.kiln")
    again = graphkiln.load(tmp_path / "fast.kiln", recompile=True)
    np.testing.assert_array_equal(again.run(feeds)["y0"], fast.run(feeds)["y0"])
