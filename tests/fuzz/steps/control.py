"""Branches, loops and recurrences."""

import numpy as np
from onnx import helper

from tests.fuzz.choices import step
from tests.fuzz.peer import need
from tests.onnx_models import graph, node


@step(2)
def recur(g, x):
    x = g.suited(x, [3], ["float32"])
    need(x.is_filled and all(len(y) < 50 for y in x.arrays))
    (operator, gates), hidden = g.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)]), g.choice([1, 5, 16, 33])
    direction, count = g.choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    w, r = (g.weights(x, count, gates * hidden, size, scale=0.125) for size in (x.shape[2], hidden))
    bias = g.weights(x, count, 2 * gates * hidden)
    lengths = g.case.value([g.numbers.integers(1, len(y) + 1, y.shape[1], np.int32) for y in x.arrays])
    state = g.fed([(count, y.shape[1], hidden) for y in x.arrays], x.dtype)
    optional = (g.choice([None, operand]) for operand in (bias, lengths, state))
    fields = {"linear_before_reset": g.flag()} if operator == "GRU" else {}
    results = g.add(
        operator, x, w, r, *optional, hidden_size=hidden, direction=direction, outputs=2, **fields
    )
    return g.choice(results)


def _inner_node(g, x, source, result):
    """A node for a subgraph. It keeps the rank, and may change the shape or capture `x`."""
    # ONNX Runtime does not check the shape of an empty part of a Concat, so such parts must agree.
    parts = [source, x.name if x.is_filled else source]
    return g.choice(
        [
            node("Neg", [source], [result]),
            node("Identity", [source], [result]),
            node("Max", [source, g.partner(x).name], [result]),
            node("Concat", parts, [result], axis=g.axis(x)),
            node("Transpose", [source], [result], perm=g.sample(range(x.rank), x.rank)),
            node("Slice", [source, *(g.case.constant([n]).name for n in (-2, 99, g.axis(x)))], [result]),
        ]
    )


def _branches(g, x, source, name):
    return {
        side: graph([_inner_node(g, x, source, name + side)], {}, [name + side])
        for side in ("then_branch", "else_branch")
    }


@step(2)
def branch(g, x):
    condition = g.case.value([np.array(flag) for flag in g.sample([True, False, g.chance(0.5)], 3)])
    return g.add("If", condition, **_branches(g, x, x.name, f"if{len(g.case.values)}"))


@step(2)
def loop(g, x):
    name = f"loop{len(g.case.values)}"
    i, go, on, old, new, early, part = (
        name + role for role in ("i", "go", "on", "old", "new", "early", "part")
    )
    nodes = [
        node("Less", [i, g.case.constant(g.choice([1, 9])).name], [on]),
        node("Less", [i, g.case.constant(1).name], [early]),
        node("If", [early], [new], **_branches(g, x, old, name))
        if g.chance(0.4)
        else _inner_node(g, x, old, new),
        # ONNX Runtime stacks parts of different shapes if their sizes agree, which ONNX does not allow.
        node("Flatten", [g.choice([old, new])], [part], axis=0)
        if g.chance(0.5)
        else _inner_node(g, x, x.name, part),
    ]
    open_shape = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.rank)
    body = graph(nodes, {i: np.array(0), go: np.array(True), old: open_shape}, [on, new, part])
    trips = g.case.value([np.array(n) for n in g.sample([1, 2, 3], 3)])
    return g.choice(g.add("Loop", trips, True, x, body=body, outputs=2))
