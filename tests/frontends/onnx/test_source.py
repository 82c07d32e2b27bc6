"""A model's inputs, its sizes, and the variants that unusual inputs call for."""

import logging

import numpy as np
import pytest

import graphkiln
from graphkiln import InputError
from graphkiln.errors import NeedsExample
from graphkiln.frontends.onnx import read_model
from graphkiln.ir import ReadSizes
from tests.onnx_models import assert_same, check, model, node, onnxruntime_outputs, parse, random, tensor


def pair(a, b):
    return model([node("Add", "a b", "y")], {"a": tensor(np.float32, a), "b": tensor(np.float32, b)}, ["y"])


@pytest.fixture
def variants(caplog):
    """Counts the variants compiled so far."""
    caplog.set_level(logging.INFO, "graphkiln")
    return lambda: sum("compiling a variant" in line for line in caplog.messages)


def test_only_real_names_share_a_symbol():
    a, b = read_model(pair(*[["batch", "?", "None", -1, None, ""]] * 2)).lower().graph.inputs
    assert [x is y for x, y in zip(a.shape, b.shape, strict=True)] == [True] + [False] * 5
    assert len({str(size) for size in a.shape + b.shape}) == 11


def test_axes_with_one_name_may_still_differ(target, variants):
    program = graphkiln.compile(pair(["n"], ["n"]), target=target)
    for sizes in (3, 3), (5, 5), (1, 4), (1, 6):
        a, b = map(random, sizes)
        assert_same(program.run({"a": a, "b": b})["y"], a + b)
    assert variants() == 1
    with pytest.raises(InputError, match="2 and 3 do not broadcast"):
        program.run({"a": random(2), "b": random(3)})


def test_an_input_of_unknown_rank_is_compiled_once_for_each_rank(target, variants):
    proto = model([node("Shape", "x", "y")], {"x": tensor(np.float32, None)}, ["y"])
    with pytest.raises(NeedsExample):
        read_model(proto).lower()
    program = graphkiln.compile(proto, target=target)
    for shape in (2, 3), (4, 1), ():
        assert program.run({"x": random(*shape)})["y"].tolist() == list(shape)
    assert variants() == 2


def test_an_axes_input_is_compiled_once_for_each_value(target, variants):
    program = graphkiln.compile(
        parse("(float[n] x, int64[1] a) => (float y) { y = Unsqueeze(x, a) }"), target
    )
    shapes = [program.run({"x": random(n), "a": [axis]})["y"].shape for n, axis in [(2, 0), (3, 1), (4, 0)]]
    assert (shapes, variants()) == ([(1, 2), (3, 1), (1, 4)], 2)


def test_an_initializer_is_the_default_of_its_input(target):
    a, b = random(2), random(2, seed=1)
    proto = model([node("Add", "a b", "y")], {"a": a, "b": b}, ["y"], {"b": b})
    program = check(target, proto, {"a": a}, a + b)
    assert list(program.inputs) == ["a"]
    assert_same(program.run({"a": a, "b": a})["y"], a + a)


def test_shapes_pin_an_axis_wherever_its_name_appears():
    source = read_model(pair(["n", "m"], ["n", "m"]), {"a": (np.int64(2), None)})
    assert [spec.shape for spec in source.inputs.values()] == [(2, "m"), (2, "m")]
    assert read_model(pair(None, [3]), {"a": ["rows", 3]}).lower().outputs["y"].shape == ("rows", 3)


@pytest.mark.parametrize("shapes", [{"c": [1]}, {"a": [1]}, {"a": [1, 4]}, {"a": [-2, 3]}, {"a": 5}, [1]])
def test_shapes_that_do_not_fit_are_refused(shapes):
    with pytest.raises(InputError, match="shapes"):
        read_model(pair(["n", 3], [3]), shapes)


CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] minus = {-1}, int64[1] four = {4},
    int64[1] end = {9223372036854775807}, int64[1] end32 = {2147483647},
    float half = {0.5}, float three = {3}, float nought = {0}, float unit = {1},
    int64 start = {0}, int64 step = {1}>"""


def exported(body):
    sizes = "b = Shape<end=1>(x) n = Shape<start=1, end=2>(x)"
    return parse(f"(float[b, n, 8] x) => (float y) {CONSTANTS} {{ {sizes} {body} }}")


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("s = Concat<axis=0>(b, n, minus, four) y = Reshape(x, s)", ("b", "n", 2, 4)),
        ("s = Concat<axis=0>(zero, minus) y = Reshape(x, s)", ("b", "8*n")),
        ("s = Concat<axis=0>(n, b, minus) y = Reshape(x, s)", ("n", "b", 8)),
        ("y = Slice(x, zero, end, one)", ("b", "n", 8)),
        ("y = Slice(x, one, end32, one)", ("b", "n - 1", 8)),
        ("y = Slice(x, minus, end, one)", ("b", 1, 8)),
        (
            """s = Concat<axis=0>(n, minus, minus, minus) r = Shape(s)
            o = ConstantOfShape<value=int64[1]{1}>(r) e = Equal(s, minus)
            w = Where(e, o, s) y = Expand(x, w)""",
            ("n", "b", "n", 8),
        ),
        ("k = Squeeze(n) r = Range(start, k, step) y = Cast<to=1>(r)", ("n",)),
        ("k = Squeeze(n) f = Cast<to=1>(k) y = Range(nought, f, unit)", ("n",)),
        (
            "f = Cast<to=1>(n) h = Mul(f, half) l = Floor(h) s = Cast<to=7>(l) y = Expand(half, s)",
            ("(n // 2)",),
        ),
        (
            """f = Cast<to=1>(n) d = Div(f, three) c = Ceil(d) m = Mul(c, three) s = Cast<to=7>(m)
            y = Expand(half, s)""",
            ("3*((n + 2) // 3)",),
        ),
    ],
)
def test_exporters_shape_arithmetic_folds_to_plain_sizes(target, variants, body, shape):
    proto = exported(body)
    module = read_model(proto).lower()
    assert module.outputs["y"].shape == shape
    assert not any(isinstance(step.op, ReadSizes) for step in module.graph.nodes)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    program = graphkiln.compile(proto, target=target)
    for feeds in {"x": random(2, 7, 8)}, {"x": random(1, 3, 8)}:
        assert_same(list(program.run(feeds).values()), onnxruntime_outputs(proto, feeds))
    assert variants() == 0


@pytest.mark.parametrize("factor", [0.1, 1 / 3, 1e15])
def test_a_size_that_floats_round_is_computed_in_floats(target, factor):
    nodes = [node("Shape", "x", "n"), node("Cast", "n", "f", to=1), node("Mul", "f k", "m")]
    proto = model([*nodes, node("Cast", "m", "y", to=7)], {"x": tensor(bool, ["n"])}, ["y"], {"k": factor})
    program = graphkiln.compile(proto, target=target)
    for n in range(0, 100, 3):
        assert program.run({"x": np.zeros(n, bool)})["y"] == int(np.float32(n) * np.float32(factor))


def test_a_size_too_large_for_a_float_is_rounded_as_the_model_says():
    proto = parse("(bool[n, 0] x) => (int64 y) { n = Shape(x) f = Cast<to=1>(n) y = Cast<to=7>(f) }")
    check("ref", proto, {"x": np.zeros((2**24 + 1, 0), bool)}, np.array([2**24, 0]))


def test_a_chain_that_would_double_a_formula_at_each_step_stays_short(target):
    nodes = [node("Slice", f"v{i} start end axis step", f"v{i + 1}") for i in range(40)]
    constants = {"start": [-2], "end": [-99], "axis": [0], "step": [-1]}
    expected = x = random(60)
    for _ in nodes:
        expected = expected[-2:-99:-1]
    check(target, model(nodes, {"v0": tensor(np.float32, ["n"])}, ["v40"], constants), {"v0": x}, expected)


def test_a_negated_size_of_zero_cannot_make_another_negative():
    proto = exported("k = Neg(b) s = Concat<axis=0>(k, minus) y = Reshape(x, s)")
    with pytest.raises(graphkiln.GraphkilnError, match="beside a size of 0"):
        graphkiln.compile(proto, target="ref").run({"x": random(0, 2, 8)})
