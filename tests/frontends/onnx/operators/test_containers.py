"""Sequences and optionals."""

import numpy as np
import pytest
from onnx import helper

import graphkiln
from graphkiln import GraphkilnError, InputError
from graphkiln.frontends.onnx import read_model
from graphkiln.ir import TensorType
from tests.onnx_models import assert_same, check, check_node, const, model, node, parse, random, run, tensor

X, Y = random(5, 2), random(3, 2)
DOUBLE = "body = b(float e, float k) => (float r) { r = Add(e, k) }"


def program_of(inputs, body):
    return parse(f"({inputs}) => (float out) <int64 first = {{0}}, float two = {{2}}> {{ {body} }}")


def has_only_tensors(proto):
    graph = read_model(proto).lower().graph
    return all(isinstance(value.type, TensorType) for step in graph.walk() for value in step.outputs)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            """e = SequenceEmpty() a = SequenceInsert(e, x) b = SequenceInsert(a, y, first)
            c = SequenceInsert(b, y) d = SequenceErase(c) out = ConcatFromSequence<axis=0>(d)""",
            np.vstack([Y, X]),
        ),
        ("s = SequenceConstruct(x, x, x) out = SequenceAt(s, i)", X),
        ("s = SplitToSequence<keepdims=0>(x) out = SequenceAt(s, i)", X[-2]),
        ("s = SplitToSequence(x) out = SequenceLength(s)", np.array(5)),
        ("s = SplitToSequence<axis=1, keepdims=0>(x) out = ConcatFromSequence<axis=0, new_axis=1>(s)", X.T),
        (f"s = SequenceConstruct(x, y) m = SequenceMap<{DOUBLE}>(s, two) out = SequenceAt(m, first)", X + 2),
        ("o = Optional(x) out = OptionalGetElement(o)", X),
    ],
)
def test_a_container_with_known_contents_leaves_only_tensors(target, body, expected):
    proto = program_of("float[n, 2] x, float[m, 2] y, int64 i", body)
    assert has_only_tensors(proto)
    check(target, proto, {"x": X, "y": Y, "i": -2}, expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("out = SequenceInsert(s, x, i)", [X, X, Y]),
        ("out = SequenceErase(s, i)", [X]),
        ("out = SequenceAt(s, i)", Y),
        ("out = SequenceLength(s)", np.array(2)),
        ("out = ConcatFromSequence<axis=0>(s)", np.vstack([X, Y])),
        (f"out = SequenceMap<{DOUBLE}>(s, s)", [X + X, Y + Y]),
    ],
)
def test_a_sequence_input(target, body, expected):
    proto = program_of("seq(float[n, 2]) s, float[5, 2] x, int64 i", body)
    check(target, proto, {"s": [X, Y], "x": X, "i": -1}, [expected])


@pytest.mark.parametrize("declared", [None, ["n"]])
def test_items_of_any_rank(target, declared):
    inputs = {"s": helper.make_sequence_type_proto(tensor(np.float32, declared)), "i": np.array(0)}
    proto = model([node("SequenceAt", "s i", "t"), node("Neg", "t", "y")], inputs, ["y"])
    program, items = graphkiln.compile(proto, target=target), [X, X[0]]
    for position, item in enumerate(items):
        assert_same(program.run({"s": items, "i": position})["y"], -item)
    with pytest.raises(InputError, match="position 2"):
        program.run({"s": items, "i": 2})


@pytest.mark.parametrize("split", [2, const(2), [1, 4], const(5)])
def test_splitting_an_axis_of_any_length(target, split):
    check_node(target, "SplitToSequence", [X, split], dynamic=True)


def test_a_loop_that_gathers_a_sequence(target):
    proto = program_of(
        "float[n, 2] x, int64 trips",
        """e = SequenceEmpty()
        s = Loop(trips, , e) <body = b(int64 i, bool c, seq(float) v) => (bool c, seq(float) w) {
            w = SequenceInsert(v, x)
        }>
        out = ConcatFromSequence<axis=1>(s)""",
    )
    assert read_model(proto).lower().outputs["out"].shape[0] == "n"
    check(target, proto, {"x": X, "trips": 3}, np.tile(X, 3))
    with pytest.raises(InputError, match="cannot join"):
        run(target, proto, {"x": X, "trips": 0})


def test_an_optional_input_with_a_default(target):
    proto = program_of(
        "optional(float[n, 2]) x",
        """c = OptionalHasElement(x)
        out = If(c) <then_branch = t() => (float a) { a = OptionalGetElement(x) },
            else_branch = e() => (float b) { b = Constant<value = float[1, 1] {7}>() }>""",
    )
    program = check(target, proto, {"x": X}, X)
    assert [program.run(feeds)["out"].tolist() for feeds in ({}, {"x": None})] == [[[7]], [[7]]]


def test_an_empty_optional(target):
    empty = node("Optional", "", "o", type=tensor(np.float32, [2]))
    check(target, model([empty, node("OptionalHasElement", "o", "y")], {}, ["o", "y"]), {}, [None, False])
    with pytest.raises(GraphkilnError, match="empty"):
        run(target, model([empty, node("OptionalGetElement", "o", "y")], {}, ["y"]), {})


def test_a_map_passes_through(target):
    scores = helper.make_map_type_proto(7, tensor(np.float32, []))
    check(target, model([node("Identity", "x", "y")], {"x": scores}, ["y"]), {"x": {3: 0.5}}, [{3: 0.5}])
