"""Long graphs need no deep recursion, and no function whose length grows with them."""

import numpy as np
import pytest

import graphkiln
from graphkiln.options import Options
from graphkiln.targets import cpu
from tests.graphs import agrees, module_of
from tests.onnx_models import assert_same, model, node, random, tensor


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


def test_no_function_grows_with_the_number_of_sizes():
    def longest_function(links):
        unit = cpu.write_program(module_of(growing(links), ("n", 8)).graph, Options()).unit
        return max(text.count("\n") for text in str(unit).split("\n}"))

    assert longest_function(400) == pytest.approx(longest_function(100), rel=0.5)
