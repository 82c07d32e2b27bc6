import numpy as np
import pytest

from graphkiln.ir import DType, format_graph
from graphkiln.ir.checker import InvalidGraph
from graphkiln.ops import Composite, Conv, ConvTranspose, If, Softmax, Window, attend, recur
from graphkiln.passes import RewriteLog, apply_rules, optimise, rewrite
from graphkiln.passes.engine import MAX_ORIGINS
from graphkiln.passes.pipeline import expansion, run_stages
from tests.passes.harness import M, N, assert_same_meaning, build, optimised, steps, tensor, weights


def test_a_rule_sees_the_functions_that_it_names():
    @rewrite("exp")
    def as_tanh(g, node):
        return g.apply("tanh", *node.inputs)

    graph = build(lambda g, x: g.apply("exp", g.apply("abs", x)), tensor(N))
    assert steps(apply_rules(graph, [as_tanh])) == "abs tanh"


def test_a_replacement_of_another_type_is_a_fault():
    @rewrite("exp")
    def shrink(g, node):
        return node.inputs[0][:1]

    with pytest.raises(InvalidGraph, match="shrink"):
        apply_rules(build(lambda g, x: g.apply("exp", x), tensor(3)), [shrink])


def test_what_rewrites_expose_is_merged_and_folded():
    graph = optimised(lambda g, x: (g.apply("exp", x * 1), g.apply("exp", x + 0)), tensor(N))
    assert steps(graph) == "exp"


def test_reads_count_later_nodes_and_outputs_but_not_dead_nodes():
    seen = []

    @rewrite("neg")
    def drop(g, node):
        return node.inputs[0]

    @rewrite("abs")
    def count(g, node):
        seen.append(g.reads(node.inputs[0]))

    def function(g, x):
        y = g.apply("exp", x)
        return g.apply("abs", -y), y + x, y

    apply_rules(build(function, tensor(N)), [drop, count])
    assert seen == [3]


def test_a_limit_stops_after_any_number_of_rewrites():
    graph = build(
        lambda g, x: g.apply("pow", g.transpose(g.transpose(x * 1, [1, 0]), [1, 0]), 2), tensor(N, M)
    )
    whole = RewriteLog()
    optimise(graph, whole)
    assert [name for name, _ in whole.fired] == ["drop_neutral_operand", "merge_transposes", "expand_power"]
    left = ["mul Transpose Transpose pow", "Transpose Transpose pow", "pow", "mul"]
    for limit, expected in enumerate(left):
        log = RewriteLog(limit)
        assert steps(optimise(graph, log)) == expected
        assert log.fired == whole.fired[:limit]


def test_a_new_node_inherits_origins_with_its_own_kind_first():
    def function(g, x):
        g.origin = ("MatMul 'a'",)
        y = x @ g.constant(weights(3, 4))
        g.origin = ("Mul 'b'",)
        return y * weights(4)

    assert optimised(function, tensor(N, 3)).outputs[0].producer.origin == ("MatMul 'a'", "Mul 'b'")


def test_long_chains_need_no_recursion_and_keep_few_origins():
    def function(g, x):
        y = x
        for index in range(1500):
            g.origin = (f"Node '{index}'",)
            y = g.concat([y, x[:, :1]], 1)[:, 1:]
        for index in range(1501):
            g.origin = (f"Transpose '{index}'",)
            y = g.transpose(y, [1, 0])
        return y[:1]

    graph = optimised(function, tensor(2, 2000))
    assert steps(graph).count("Transpose") == 1
    assert max(len(node.origin) for node in graph.nodes) <= MAX_ORIGINS


def test_subgraphs_are_rewritten():
    def function(g, condition, x):
        branches = []
        for exponent in 1, 2:
            with g.subgraph() as scope:
                result = g.apply("pow", x, exponent) + 0
            branches.append(scope.close([result], [x]))
        return g.emit(If((x.type,), (), *branches), condition, x)

    (node,) = optimised(function, tensor(dtype=DType.BOOL), tensor(N)).nodes
    assert (steps(node.op.then), steps(node.op.otherwise)) == ("", "mul")


def _attention(g, x):
    return attend(g, x, x, x, lambda scores: scores * 0.5)


def _transposed_convolution(g, x):
    return g.emit(ConvTranspose(Window((3,), (2,), (1,), (1,), (7,)), 1), x, g.constant(weights(2, 3, 3)))


def _recurrence(g, x):
    return recur(g, lambda state, step: [g.emit(Softmax(1), state + step)] * 2, [x[0]], [x])


def expand_composites(graph, keep):
    return run_stages(graph, [expansion(keep)])


@pytest.mark.parametrize("function", [_attention, _transposed_convolution, _recurrence])
def test_every_composite_can_be_expanded(function):
    graph = build(function, tensor(3, 2, 4))
    expanded = expand_composites(graph, lambda node: False)
    assert not any(isinstance(node.op, Composite) for node in expanded.walk())
    assert_same_meaning(graph, expanded)


def test_composites_inside_a_decomposition_can_be_kept():
    def keep(node):
        return isinstance(node.op, Softmax | Conv)

    attention = expand_composites(build(_attention, tensor(N, M, 4)), keep)
    assert steps(attention) == "Transpose MatMul mul Softmax MatMul"
    assert steps(expand_composites(build(_transposed_convolution, tensor(N, 2, 4)), keep)).startswith("Conv ")


def test_optimising_leaves_its_argument_alone():
    array = weights(3, 4)
    graph = build(lambda g, x: x @ g.constant(array) * weights(4) + 0, tensor(N, 3))
    text = format_graph(graph)
    optimise(graph)
    assert format_graph(graph) == text
    np.testing.assert_array_equal(array, weights(3, 4))
