"""Loops whose trips differ in a rank or an axis, held to ONNX Runtime's results."""

import numpy as np
import pytest

import graphkiln
from graphkiln import GraphkilnError
from tests.onnx_models import assert_same, check, onnxruntime_session, parse, random

X = random(3, 2, 4)
CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64 i0 = {0}, int64 i1 = {1}, int64 i3 = {3},
    float nought = {0}, float two = {2}, bool yes = {1}, int64[4] order = {2, 0, 1, 0}>"""
ROW = "a = Unsqueeze(i, zero) e = Add(a, one) row = Slice(x, a, e)"


def model(text, inputs="int64 n, float[T, 2, 4] x", outputs="y"):
    """No rank is declared, as exporters leave it where they cannot infer one."""
    declared = ", ".join(f"float[] {name}" for name in outputs.split())
    return parse(f"({inputs}) => ({declared}) {CONSTANTS} {{ {text} }}")


def loop(operands, body, carried="v", results="w", outputs="y", counter="i"):
    taken, given = ("".join(f", float[] {x}" for x in names.split()) for names in (carried, results))
    c = f"{counter}_on"
    return f"""{outputs} = Loop({operands}) <body = b(int64 {counter}, bool {c}{taken})
        => (bool {c}_next{given}) {{ {c}_next = Identity({c}) {body} }}>"""


def choice(condition, then, otherwise, result="w"):
    return f"""{result} = If({condition}) <then_branch = t() => (float[] p) {{ p = {then} }},
        else_branch = f() => (float[] q) {{ q = {otherwise} }}>"""


def trips(*counts, x=X):
    return [{"n": np.array(count), "x": x} for count in counts]


def compare(target, proto, runs, interpreted=()):
    """`interpreted` is an operator that must be among the fallbacks. Without one, there must be none."""
    program, session = graphkiln.compile(proto, target=target), onnxruntime_session(proto)
    for feeds in runs:
        assert_same(list(program.run(feeds).values()), session.run(None, feeds))
    if target == "cpu":
        assert interpreted in program.fallbacks if interpreted else not program.fallbacks
    return program


ADD_ROW = "row = Gather(x, i) w = Add(v, row)"
SQUEEZE_IF_ONE = "d = Shape<end=1>(row) is_one = Equal(d, one) " + choice(
    "is_one", "Squeeze(row, zero)", "Identity(row)"
)
COMPILED = {
    "an accumulator starts as a scalar": (loop("n, yes, nought", ADD_ROW), (3, 1, 0, 2)),
    "and a second copies it": (
        loop("n, yes, nought, nought", f"{ADD_ROW} k = Neg(v)", "v u", "w k", "_, y"),
        (3, 2, 1, 0),
    ),
    "and it is stacked": (loop("n, yes, nought", f"{ADD_ROW} s = Neg(w)", "v", "w s", "_, y"), (3, 1)),
    "and it is in another loop": (
        loop("i3, yes, nought", loop("n, yes, u", ADD_ROW, outputs="k"), "u", "k", counter="j"),
        (2, 1, 0),
    ),
    "the first trip starts a list": (
        loop(
            "n, yes, nought",
            f"{ROW} first = Equal(i, i0) " + choice("first", "Identity(row)", "Concat<axis=0>(v, row)"),
        ),
        (3, 1),
    ),
    "the rank falls a fixed number of times": (
        loop("i3, yes, x", "w = ReduceSum<keepdims=0>(v, zero)"),
        (0,),
    ),
    "the counter is an axis": (loop("i3, yes, x", "w = CumSum(v, i)"), (0,)),
    "a row is squeezed": (loop("n, yes", f"{ROW} w = Squeeze(row)", ""), (3, 1)),
    "if its size is 1": (loop("n, yes", f"{ROW} {SQUEEZE_IF_ONE}", ""), (3, 1)),
    "at a position from data": (
        loop("n, yes", f"k = Gather(order, i) {ROW.replace('(i,', '(k,')} {SQUEEZE_IF_ONE}", ""),
        (4, 2),
    ),
    "an unused result differs in rank": (
        """c = Greater(n, i1) _, y = If(c) <
            then_branch = t() => (float[] a, float[] b) { a = Flatten(x) b = Neg(x) },
            else_branch = e() => (float[] d, float[] f) { d = Neg(x) f = Abs(x) }>""",
        (0, 2),
    ),
}


@pytest.mark.parametrize("name", COMPILED)
def test_what_is_compiled(target, name):
    text, counts = COMPILED[name]
    compare(target, model(text), trips(*counts))


def test_a_scan_may_start_from_a_scalar(target):
    text = """y = Scan(nought, x) <num_scan_inputs = 1, body = b(float[] v, float[] row) => (float[] w) {
        w = Add(v, row) }>"""
    check(target, model(text), *trips(0), X.sum(0))


def test_a_loop_over_the_rows_is_proved_to_stay_inside(target):
    text = "s = Shape(x) rows = Gather(s, i0) " + loop("rows, yes", f"{ROW} {SQUEEZE_IF_ONE}", "")
    program = compare(target, model(text), trips(0) + trips(0, x=X[:1]))
    assert not program._variants


FROM_DATA = "k = Gather(order, i) axes = Unsqueeze(k, zero)"
INTERPRETED = {
    "CumSum": (loop("n, yes, x", "m = Mod(i, i3) w = CumSum(v, m)"), (5, 3, 0, 20)),
    "ReduceMax": (loop("n, yes, x", f"{FROM_DATA} m = ReduceMax(v, axes) w = Sub(v, m)"), (1, 4)),
    "Slice": (loop("n, yes, x", f"{FROM_DATA} e = Add(axes, one) w = Slice(v, zero, e, axes)"), (4, 2)),
    "Unsqueeze": (loop("n, yes, x", "w = Unsqueeze(v, zero)"), (4, 3, 1, 0, 4)),
    "Squeeze": (
        loop(
            "n, yes, nought",
            f"{ROW} r = Squeeze(row) s = Shape(r) k = Size(s) m = Cast<to=1>(k) w = Add(v, m)",
        ),
        (3, 5),  # past the end, the row is empty
    ),
    "If": (
        loop(
            "n, yes, x", "m = Mod(i, i3) c = Equal(m, i1) " + choice("c", "Flatten(v)", "Reshape(v, s)")
        ).replace("y = Loop", "s = Shape(x) y = Loop"),
        (4, 5),
    ),
    "Scan": (
        """a = Unsqueeze(n, zero) axes = Slice(order, zero, a)
        y = Scan(x, axes) <num_scan_inputs = 1, body = b(float[] v, int64 k) => (float[] w) {
            w = CumSum(v, k) }>""",
        (4, 2),
    ),
    "Loop": (
        loop(
            "n, yes, x",
            loop("n, yes, u", f"{FROM_DATA} w = CumSum(v, k)", outputs="r"),
            "u",
            "r",
            counter="j",
        ),
        (3, 0),
    ),
    "SequenceInsert": (
        """none = SequenceEmpty()
        all = Loop(n, yes, none) <body = b(int64 i, bool c, seq(float[]) v) => (bool d, seq(float[]) w) {
            d = Identity(c) k = Gather(order, i) t = CumSum(x, k) w = SequenceInsert(v, t) }>
        y = ConcatFromSequence<axis=1>(all)""",
        (4, 3),
    ),
    "NonZero": (
        loop(
            "n, yes, x",
            f"""{FROM_DATA} t = CumSum(v, k) r = Relu(t) z = NonZero(r) f = Cast<to=1>(z)
            m = ReduceSum<keepdims=0>(f) w = Sub(t, m)""",
        ),
        (4,),
    ),
}


@pytest.mark.parametrize("operator", INTERPRETED)
def test_what_is_interpreted(target, operator):
    text, counts = INTERPRETED[operator]
    compare(target, model(text), trips(*counts), operator)


def test_only_the_loop_is_interpreted():
    text = "t = Tanh(x) " + loop("n, yes, t", f"{FROM_DATA} w = CumSum(v, k)", outputs="r") + " y = Exp(r)"
    program = compare("cpu", model(text), trips(4, 3), "Loop")
    assert not {"Tanh", "Exp"} & set(program.fallbacks)
    assert len(program._variants) == 1


def test_nested_loops_are_not_peeled_exponentially_often():
    text = "w10 = Unsqueeze(v10, zero)"
    for level in reversed(range(10)):
        start, result = (f"v{level}", f"w{level}") if level else ("x", "y")
        text = loop(f"n, yes, {start}", text, f"v{level + 1}", f"w{level + 1}", result, f"trip{level}")
    check("ref", model(text), *trips(1), X[None])


def test_a_model_with_no_inputs(target):
    text = "n = Add(i3, i3) k = Mul(n, i3) " + loop("k, yes, two", "w = Unsqueeze(v, zero)")
    compare(target, model(text, inputs=""), [{}], "Loop")


def test_an_error_counts_only_in_a_trip_that_runs(target):
    program = compare(target, model(loop("n, yes, x", "w = CumSum(v, i)")), trips(3), "Loop")
    with pytest.raises(GraphkilnError, match=r"CumSum.*axis 3 is out of range"):
        program.run(*trips(4))
    assert_same(program.run(*trips(1))["y"], X.cumsum(0))


def test_a_rank_that_is_random(target):
    text = "r = RandomUniform<shape=[1]>() h = Mul(r, two) k = Cast<to=7>(h) c = Cast<to=9>(k) "
    program = graphkiln.compile(model(text + choice("c", "Flatten(x)", "Identity(x)", "y")), target=target)
    results = [program.run(*trips(0))["y"] for _ in range(40)]
    assert {y.shape for y in results} == {(3, 8), X.shape}
    assert all(np.array_equal(y.ravel(), X.ravel()) for y in results)


@pytest.mark.parametrize("count", ["i3", "n"])
def test_each_trip_draws_its_own_numbers(count):
    body = "r = RandomUniformLike<seed=1.0>(x) s = Add(r, nought) w = CumSum(v, i)"
    proto = model(loop(f"{count}, yes, x", body, "v", "w s", "z, y"), outputs="y z")
    first, second = (graphkiln.compile(proto, target="ref").run(*trips(3))["y"] for _ in range(2))
    assert len(np.unique(first)) == first.size
    assert_same(first, second)


def test_a_node_may_need_an_open_axis_to_have_been_squeezed(target):
    text = "s = Squeeze(x) folded = Neg(two) t = Mul(s, folded) y = Transpose<perm=[1, 0]>(t)"
    proto = model(text, "float[T, 2, 4] x")
    program = compare(target, proto, [{"x": X[:1]}])
    with pytest.raises(GraphkilnError, match="not a permutation of 3 axes"):
        program.run({"x": X})


@pytest.mark.parametrize("reader", ["MatMul(flat, z)", "ConstantOfShape(spare)"], ids=lambda x: x[:6])
def test_what_one_branch_demands_of_the_sizes_does_not_bind_the_other(target, reader):
    text = f"""{choice("c", "Identity(x)", "Identity(z)")} flat = Reshape(w, all)
        size = Shape(flat) least = Shape(z) spare = Sub(size, least) y = {reader}"""
    proto = model(f"all = Neg(one) {text}", "bool c, float[T, 2] x, float[K] z")
    runs = [(True, random(2, 2), random(4)), (False, random(1, 2), random(5))]
    compare(target, proto, [{"c": np.array(c), "x": x, "z": z} for c, x, z in runs])
