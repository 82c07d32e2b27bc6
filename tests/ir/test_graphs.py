"""Building, folding, checking and printing."""

import numpy as np
import pytest

from graphkiln.errors import GuardFailed, InputError, ModelError, NeedsExample
from graphkiln.ir import DType, Sizes, Symbol, TensorType, check, dims, format_graph, run_graph
from graphkiln.ir.checker import InvalidGraph
from graphkiln.ir.folding import FREE_GROWTH_BYTES
from graphkiln.ops import Builder

n, m = Symbol("n"), Symbol("m")


def floats(*shape):
    return TensorType(DType.FLOAT32, shape)


@pytest.fixture
def g():
    return Builder()


def test_a_repeated_node_is_built_once(g):
    x = g.input(floats(n))
    assert x + 1 is x + 1
    assert x + 1 is not x + 2


def test_zeros_of_either_sign_are_different_constants(g):
    assert g.constant(0.0) is not g.constant(-0.0)


def test_constants_fold(g):
    assert (g.constant([1, 2]) * 3 + 1).data.tolist() == [4, 7]


def test_sizes_fold_to_expressions(g):
    g.input(floats(n, m))
    total = g.reduce("mul", g.constant([n, m, 4]), [0]) / 2
    assert g.sizes_in(total) == [2 * n * m]


def test_folding_does_not_grow_a_constant_past_the_cap(g):
    count = FREE_GROWTH_BYTES // 4
    assert g.full([count], 1, DType.FLOAT32).data is not None
    assert g.full([count + 1], 1, DType.FLOAT32).data is None


def test_folding_rearranges_a_large_weight_but_does_not_widen_it(g):
    weight = g.constant(np.ones((512, 512), np.int8))
    assert g.transpose(weight, (1, 0)).data is not None
    assert g.cast(weight, DType.FLOAT32).data is None


def test_folding_leaves_long_formulas_to_the_run(g):
    g.input(floats(n, m))
    size = g.constant(n + m)
    for _ in range(40):
        size = size * size + 1
    assert not isinstance(size.producer.op, Sizes)
    assert run_graph(g.finish([size - size]), [np.zeros((1, 1))]) == [0]


def test_a_fold_that_fails_is_left_to_the_run(g):
    graph = g.finish([g.gather(g.constant([1.0]), 0, g.constant(3))])
    with pytest.raises(InputError, match="index 3"):
        run_graph(graph, [])


def test_a_requirement_is_proved_refused_or_checked(g):
    x = g.input(floats(n))
    g.require(0, "<=", n, "never shown")
    assert not g.scopes[0].nodes
    with pytest.raises(ModelError, match="has n"):
        g.require(n + 1, "<=", n, "has {}", n)
    g.require(n, "==", 2, "has {}", n)
    with pytest.raises(InputError, match="has 3"):
        run_graph(g.finish([x]), [np.zeros(3)])


def test_an_assumption_needs_an_example_and_is_then_guarded(g):
    x = g.input(floats(n))
    with pytest.raises(NeedsExample):
        g.assume(n)
    g.examples = {x: np.zeros(4)}
    assert g.assume(dims.maximum(n, 1) * 2) == 8
    with pytest.raises(GuardFailed):
        run_graph(g.finish([x]), [np.zeros(5)])


def test_an_example_says_nothing_of_a_subgraphs_inputs(g):
    x = g.input(floats(2))
    g.examples = {x: np.array([1, 2], np.float32)}
    with g.subgraph():
        assert g.example_of(x * 2).tolist() == [2, 4]
        assert g.example_of(x * g.input(floats(2))) is None


def test_a_subgraph_captures_values_and_copies_constants(g):
    x, two = g.input(floats(n)), g.constant(2, DType.FLOAT32)
    with g.subgraph() as scope:
        outputs = [x * two]
    assert scope.captures(outputs) == [x]
    check(scope.close(outputs, [x]), {n})


def test_inlining_takes_sizes_from_the_new_inputs(g):
    inner = Builder()
    graph = inner.finish([inner.flatten(inner.input(floats(n, 2)))])
    assert g.inline(graph, [g.input(floats(m, 2))])[0].shape == (2 * m,)


def test_printing_numbers_values_and_leaves_out_dead_ones(g):
    x = g.input(floats(n, 3))
    g.apply("exp", x)
    g.origin = ("Neg 'flip'",)
    assert format_graph(g.finish([-x]), origins=True).splitlines() == [
        "graph(%0: float32[n, 3])",
        "  %1: float32[n, 3] = neg %0  # Neg 'flip'",
        "  return %1",
    ]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda graph: graph.nodes.reverse(), "before it is computed"),
        (lambda graph: graph.nodes.pop(), "never computed"),
        (lambda graph: setattr(graph, "binds", ()), "unbound size"),
        (lambda graph: setattr(graph.outputs[0], "type", floats(7)), "gives"),
        (lambda graph: setattr(graph.outputs[0], "producer", graph.nodes[0]), "another producer"),
    ],
)
def test_the_checker_finds_damage(g, damage, complaint):
    graph = g.finish([g.apply("exp", -g.input(floats(n)))])
    check(graph)
    damage(graph)
    with pytest.raises(InvalidGraph, match=complaint):
        check(graph)
