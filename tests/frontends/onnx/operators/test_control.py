"""If, Loop and Scan."""

import numpy as np
import pytest

import graphkiln
from graphkiln import GraphkilnError, InputError, ModelError
from graphkiln.frontends.onnx import read_model
from graphkiln.ir import check as check_graph
from graphkiln.ops import If
from graphkiln.runtime.options import Options
from graphkiln.targets.cpu import write_program
from tests.onnx_models import assert_same, check, graph, model, node, parse, random

X = random(3, 2)
CONSTANTS = "<int64[1] zero = {0}, int64[1] one = {1}, float ten = {10}, bool yes = {1}>"


def branching(inputs, prelude, then, otherwise):
    return parse(f"""({inputs}) => (float y) {CONSTANTS} {{ {prelude}
        y = If(c) <then_branch = t() => (float a) {{ {then} }},
            else_branch = e() => (float b) {{ {otherwise} }}>
    }}""")


def looping(operands, body, results=1):
    """The body takes `i`, `c` and `v`, and gives `more`, `w` and, for a second result, `s`."""
    names, outputs = ("y", "float y") if results == 1 else ("y, z", "float y, float z")
    return parse(f"""(int64 trips, float[n, 2] x) => ({outputs}) {CONSTANTS} {{
        {names} = Loop({operands}) <body = b(int64 i, bool c, float v)
            => (bool more, float w{", float s" * (results - 1)}) {{ {body} }}>
    }}""")


def runner(proto, target):
    program = graphkiln.compile(proto, target=target)
    return lambda **feeds: list(program.run(feeds).values())


def test_branches_of_different_sizes(target):
    run = runner(branching("bool c, float[n, 2] x", "", "a = Concat<axis=0>(x, x)", "b = Neg(x)"), target)
    assert_same(run(c=True, x=X), [np.vstack([X, X])])
    assert_same(run(c=False, x=X), [-X])


def test_a_constant_condition_imports_one_branch():
    proto = branching("float[3, 2] x", "c = Identity(yes)", "a = Neg(x)", "b = MatMul(x, x)")
    assert not any(isinstance(step.op, If) for step in read_model(proto).lower().graph.nodes)
    check("ref", proto, {"x": X}, -X)


def test_branches_of_different_ranks(target):
    prelude = "n = Shape<end=1>(x) c = Equal(n, one)"
    run = runner(branching("float[n, 2] x", prelude, "a = Squeeze(x, zero)", "b = Identity(x)"), target)
    for x, expected in (X, X), (X[:1], X[0]), (X[:2], X[:2]):
        assert_same(run(x=x), [expected])


@pytest.mark.parametrize("invalid", [True, False])
def test_an_invalid_branch_fails_only_when_taken(target, invalid):
    bodies = ["{} = MatMul(x, x)", "{} = Neg(x)"][:: 1 if invalid else -1]
    run = runner(branching("bool c, float[3, 2] x", "", bodies[0].format("a"), bodies[1].format("b")), target)
    assert_same(run(c=not invalid, x=X), [-X])
    with pytest.raises(GraphkilnError, match=r"MatMul.*inner sizes"):
        run(c=invalid, x=X)


def test_branches_share_only_equal_weights():
    weights = random(64, 64)
    nearly = weights.copy()
    nearly[0, 1] += 1

    def weight_bytes(other):
        branches = {
            f"{name}_branch": graph([node("MatMul", f"x {w}", name)], {}, [name])
            for name, w in [("then", "w"), ("else", "other")]
        }
        feeds = {"c": np.array(False), "x": random(3, 64)}
        proto = model([node("If", "c", "y", **branches)], feeds, ["y"], {"w": weights, "other": other})
        check("cpu", proto, feeds, feeds["x"] @ other)
        return write_program(read_model(proto).lower().graph, Options()).layout.weight_bytes

    assert weight_bytes(weights) == weights.nbytes
    assert weight_bytes(nearly) == 2 * weights.nbytes


def test_branches_must_agree_in_type():
    with pytest.raises(ModelError, match="types differ"):
        read_model(branching("bool c, float x", "", "a = Neg(x)", "b = Not(c)")).lower()


@pytest.mark.parametrize("trips", [3, 0, -1])
def test_a_carried_value_that_grows(target, trips):
    proto = looping("trips, yes, x", "more = Identity(c) w = Concat<axis=0>(v, x) s = Neg(x)", results=2)
    check_graph(read_model(proto).lower().graph)
    count = max(trips, 0)
    expected = [np.tile(X, (count + 1, 1)), np.tile(-X, (count, 1, 1))]
    assert_same(runner(proto, target)(trips=trips, x=X), expected)


def test_a_loop_with_only_a_condition(target):
    body = "w = Add(v, v) top = ReduceMax<keepdims=0>(w) more = Less(top, ten) s = Identity(top)"
    x = np.ones((1, 2), np.float32)
    assert_same(
        runner(looping(", yes, x", body, 2), target)(trips=0, x=x), [x * 16, np.float32([2, 4, 8, 16])]
    )


def test_a_loop_with_only_a_count_ignores_its_condition(target):
    assert_same(runner(looping("trips, , x", "more = Not(c) w = Add(v, x)"), target)(trips=3, x=X), [4 * X])


@pytest.mark.parametrize("test", ["t = ReduceMin<keepdims = 0>(w) more = Less(t, t)", "more = Less(i, i)"])
def test_a_loop_with_only_a_count_may_break(target, test):
    assert_same(runner(looping("trips, , x", f"w = Add(v, x) {test}"), target)(trips=3, x=X), [2 * X])


def test_a_scan_output_may_take_its_size_from_data_but_may_not_change(target):
    body = "more = Identity(c) w = Identity(v) k = Unsqueeze(i, zero) e = Add(k, one) s = Slice(x, zero, e)"
    run = runner(looping("trips, yes, x", body, results=2), target)
    assert_same(run(trips=2, x=X[:1])[1], np.stack([X[:1], X[:1]]))
    with pytest.raises(InputError, match="changes between iterations"):
        run(trips=2, x=X)


def test_nested_loops_that_each_grow_are_not_retried_exponentially():
    nodes = [node("Concat", "v20 x", "w20", axis=0)]
    for level in reversed(range(20)):
        inner = level + 1
        body = graph(nodes, [f"i{inner}", f"c{inner}", f"v{inner}"], [f"c{inner}", f"w{inner}"])
        nodes = [
            node("Loop", ["once", "", "x"], f"r{level}", body=body),
            node("Concat", f"v{level} r{level}", f"w{level}", axis=0),
        ]
    feeds = {"x": X, "v0": X}
    check("ref", model(nodes, feeds, ["w0"], {"once": 1}), feeds, np.tile(X, (22, 1)))


RUNNING_SUM = "body = b(float s, float e) => (float t, float o) { t = Add(s, e) o = Identity(t) }"


@pytest.mark.parametrize("steps", [4, 0])
def test_scan_along_other_axes_and_backward(target, steps):
    proto = parse(f"""(float[2] start, float[2, n] x) => (float last, float y) {{
        last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1], {RUNNING_SUM}>
    }}""")
    x = random(2, steps)
    check(
        target, proto, {"start": np.zeros(2, np.float32), "x": x}, [x.sum(1), x[:, ::-1].cumsum(1)[:, ::-1]]
    )


def test_the_first_scan_has_a_length_for_each_row(target):
    text = f"""(int64[2] lengths, float[2, 1] start, float[2, 3, 1] x) => (float last, float y) {{
        last, y = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1], {RUNNING_SUM}>
    }}"""
    feeds = {"lengths": [3, 2], "start": [[0], [10]], "x": np.arange(6, dtype=np.float32).reshape(2, 3, 1)}
    expected = np.float32([[3], [17]]), np.float32([[2, 3, 3], [14, 17, 0]])[..., None]
    check(target, parse(text, opset=8), feeds, expected)


@pytest.mark.parametrize(
    "body",
    [
        "more = Identity(c) w = Concat<axis=0>(v, v) s = ReduceSum(v)",
        "more = Identity(c) t = ReduceSum(v, zero) w = Concat<axis=0>(v, t) s = ReduceMax(w)",
        "t = Neg(x) w = Concat<axis=0>(v, t) s = ReduceL1(w) top = ReduceL1(v) more = Less(top, ten)",
        "more = Identity(c) t = Neg(x) w = Concat<axis=0>(t, v) s = ReduceMax(v)",
    ],
)
def test_a_value_that_grows_in_place_can_be_read_meanwhile(body):
    proto = looping("trips, yes, x", body, results=2)
    run, reference = runner(proto, "cpu"), runner(proto, "ref")
    for trips in 5, 0, 1, 7:
        assert_same(run(trips=trips, x=X), reference(trips=trips, x=X))


def test_appending_in_a_loop_moves_only_the_new_rows():
    proto = looping("trips, , x", "more = Identity(c) t = Neg(x) w = Concat<axis=0>(v, t)")
    profile = graphkiln.compile(proto).profile({"trips": np.array(200), "x": X}, runs=1)
    assert sum(kernel.bytes for kernel in profile.kernels) < 5 * 200 * X.nbytes
