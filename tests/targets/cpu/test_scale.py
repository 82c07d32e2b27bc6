"""Long graphs need no deep recursion, and no function whose length grows with them."""

import numpy as np
import pytest

import graphkiln
from graphkiln.frontends.onnx import read_model
from graphkiln.runtime.options import Options
from graphkiln.targets import cpu
from tests.graphs import agrees, module_of
from tests.onnx_models import assert_same, graph, model, node, random, tensor


def test_a_chain_10000_deep_compiles(target):
    operators = ["Abs", "Neg", "Sin", "Neg"]
    nodes = [node(operators[index % 4], f"v{index}", f"v{index + 1}") for index in range(10_000)]
    expected = x = random(3, 8)
    for _ in range(2500):
        expected = -np.sin(-abs(expected))
    program = graphkiln.compile(model(nodes, {"v0": tensor(np.float32, ["n", 8])}, ["v10000"]), target)
    assert_same(program.run({"v0": x})["v10000"], expected, rtol=1e-3)


def growing(links):
    """Every link has sizes of its own."""

    def build(g, x):
        for _ in range(links):
            x = g.pad(x, [1, 0], [0, 0], 1.0)
        return x

    return build


def test_sizes_that_are_worked_out_in_several_functions_are_right():
    agrees(growing(40), ("n", 8), sizes=[{"n": 3}, {"n": 0}])


def longest_function(prepared):
    unit = cpu.write_program(prepared, Options()).unit
    return max(text.count("\n") for text in str(unit).split("\n}"))


def test_no_function_grows_with_the_number_of_sizes():
    def lines(links):
        return longest_function(module_of(growing(links), ("n", 8)).graph)

    assert lines(400) == pytest.approx(lines(100), rel=0.5)


def loop_in_a_branch(kernels):
    """Each trip looks its rows up by `picks`, and then takes running sums, each of which is a kernel."""
    nodes = [node("Gather", "old picks", "v0", name="lookup"), node("Identity", "go", "on")]
    nodes += [node("CumSum", f"v{i} axis", f"v{i + 1}") for i in range(kernels)]
    taken = {"trip": tensor(np.int64, []), "go": tensor(bool, []), "old": tensor(np.int64, [None])}
    loop = node("Loop", ["trips", "", "x"], "a", body=graph(nodes, taken, ["on", f"v{kernels}"]))
    then, otherwise = graph([loop], {}, ["a"]), graph([node("Neg", "x", "b")], {}, ["b"])
    inputs = {"flag": tensor(bool, []), "x": tensor(np.int64, ["n"]), "picks": tensor(np.int64, ["k"])}
    branch = node("If", "flag", "y", then_branch=then, else_branch=otherwise)
    return model([branch], inputs, ["y"], {"trips": 3, "axis": 0})


def test_no_function_grows_with_the_body_of_a_loop():
    def lines(kernels):
        return longest_function(cpu.prepare(read_model(loop_in_a_branch(kernels)).lower().graph))

    assert lines(600) == pytest.approx(lines(150), rel=0.5)


def test_a_body_that_spans_several_functions_gives_its_results_and_its_errors():
    compiled, reference = (graphkiln.compile(loop_in_a_branch(300), target) for target in ("cpu", "ref"))
    with pytest.raises(graphkiln.InputError, match="lookup"):  # on the second trip
        compiled.run({"flag": True, "x": [1, 2, 3], "picks": [2, 0]})
    for flag in (True, False):
        feeds = {"flag": flag, "x": [1, -2, 3], "picks": [2, 0, 1, 1]}
        assert_same(compiled.run(feeds)["y"], reference.run(feeds)["y"])
