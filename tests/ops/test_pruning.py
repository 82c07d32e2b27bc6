"""Results of subgraphs that nothing needs."""

import numpy as np
import pytest

from graphkiln.frontends.onnx import read_model
from graphkiln.ir import check as check_graph
from graphkiln.ops import If, Loop, Recurrence
from tests.onnx_models import check, parse, random

X = random(3, 2)


def result_counts(proto):
    graph = read_model(proto).lower().graph
    check_graph(graph)
    return [len(node.outputs) for node in graph.walk() if isinstance(node.op, If | Loop | Recurrence)]


@pytest.mark.parametrize(
    "holder",
    [
        """k, ys = Loop(n, , h) <body = b(int64 i, bool c, float[1, B, 2] p)
            => (bool c, float[1, B, 2] o, float[T, 1, B, 2] y) {
            y, o = GRU<hidden_size=2>(x, w, w, , , p) }>""",
        """k, ys = Scan(h, x) <num_scan_inputs = 1, body = b(float[1, B, 2] p, float[B, 2] e)
            => (float[1, B, 2] o, float[T, 1, B, 2] y) { y, o = GRU<hidden_size=2>(x, w, w, , , p) }>""",
        """c = Cast<to=9>(n)
        ys, k = If(c) <then_branch = t() => (float[T, 1, B, 2] y, float[1, B, 2] o) {
                y, o = GRU<hidden_size=2>(x, w, w, , , h) },
            else_branch = e() => (float[T, 1, B, 2] u, float[1, B, 2] v) {
                a = Constant<value_ints=[1]>() u = Unsqueeze(x, a) v = Neg(h) }>""",
    ],
    ids=["Loop", "Scan", "If"],
)
def test_a_recurrence_whose_steps_nothing_reads(target, holder):
    weights = ", ".join(map(str, random(12)))
    proto = parse(f"""(float[T, B, 2] x, float[1, B, 2] h, int64 n) => (float[1, B, 2] k)
        <float[1, 6, 2] w = {{{weights}}}> {{ {holder} }}""")
    assert result_counts(proto) == [1, 1]
    check(target, proto, {"x": random(9, 7, 2), "h": random(1, 7, 2), "n": np.array(2)})


@pytest.mark.parametrize(
    ("update", "kept", "expected"),
    [
        ("d = Neg(a)", 1, X),
        ("d = Add(a, b)", 3, 4 * X),  # `b` needs `c` in its turn
        ("s = Size(c) t = Cast<to=1>(s) d = Mul(a, t)", 2, 72 * X),  # only the size of `c`
    ],
)
def test_a_carried_value_stays_only_if_a_result_needs_it(target, update, kept, expected):
    proto = parse(f"""(int64 n, float[3, 2] x) => (float y) {{
        y, u, v = Loop(n, , x, x, x) <body = body(int64 i, bool go, float a, float b, float c)
            => (bool go, float d, float e, float f) {{
            {update} m = ReduceMin<keepdims=0>(c) z = Div(m, m) p = Mul(z, x) e = Add(b, p)
            f = Concat<axis=0>(c, x) }}>
    }}""")
    assert result_counts(proto) == [kept]
    check(target, proto, {"n": np.array(2), "x": X}, expected)


def test_a_value_that_only_inner_loops_pass_on_is_dropped(target):
    proto = parse("""(int64 n, float[3, 2] x) => (float y) {
        none = SequenceEmpty()
        y, all = Loop(n, , x, none) <body = outer(int64 i, bool go, float a, seq(float) s)
            => (bool go, float b, seq(float) t) {
            b, t = Loop(n, , a, s) <body = inner(int64 j, bool on, float c, seq(float) u)
                => (bool on, float d, seq(float) v) { d = Add(c, x) v = SequenceInsert(u, d) }> }>
    }""")
    assert result_counts(proto) == [1, 1]
    program = check(target, proto, {"n": np.array(2), "x": X}, 5 * X)
    assert target == "ref" or not program.fallbacks


def test_a_result_stays_if_its_size_is_read(target):
    proto = parse("""(bool c, float[3, 2] x) => (int64 y) {
        u, v = If(c) <then_branch = t() => (float a, float b) { a = Neg(x) b = Concat<axis=0>(x, x) },
            else_branch = e() => (float d, float f) { d = Abs(x) f = Neg(x) }>
        y = Size(v)
    }""")
    assert result_counts(proto) == [1]
    check(target, proto, {"c": np.array(True), "x": X}, np.array(12))
