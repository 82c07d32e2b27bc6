"""GRU, LSTM and RNN, alone and inside subgraphs, where often nothing reads some of their results."""

import numpy as np

from tests.fuzz.choices import step
from tests.fuzz.peer import need
from tests.fuzz.steps.control import flags, trip_counts
from tests.fuzz.subgraphs import COUNTER, subgraph


def _steps_of(g, x):
    if g.is_young and g.flag():  # of an open length, as in most real models
        width = g.choice([1, 4, 17])
        sizes = zip(g.choice([(5, 2, 19), (3, 40, 1)]), g.size([1, 2, 7]), strict=True)
        x = g.fed([(length, batch, width) for length, batch in sizes], "float32")
    x = g.suited(x, [3], ["float32"])
    need(x.is_filled and all(len(y) < 50 for y in x.arrays))  # an empty batch kills ONNX Runtime
    return x


def _layer(g, x):
    """A first state, and a function that adds the layer for some state, and gives all states and the last."""
    (operator, gates), hidden = g.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)]), g.choice([1, 5, 16, 33])
    direction, count = g.choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    w, r = (g.weights(x, count, gates * hidden, size, scale=0.125) for size in (x.shape[2], hidden))
    bias = g.weights(x, count, 2 * gates * hidden)
    lengths = g.case.value([g.numbers.integers(1, len(y) + 1, y.shape[1], np.int32) for y in x.arrays])
    optional = [g.choice([None, operand]) for operand in (bias, lengths)]
    fields = {"hidden_size": hidden, "direction": direction, "linear_before_reset": g.flag()}
    state = g.fed([(count, y.shape[1], hidden) for y in x.arrays], x.dtype)
    return state, lambda state: g.add(operator, x, w, r, *optional, state, outputs=2, **fields)


@step(2)
def recur(g, x):
    state, layer = _layer(g, _steps_of(g, x))
    return g.choice(layer(g.choice([None, state])))


@step(2)
def recur_in_subgraph(g, x):
    x = _steps_of(g, x)
    state, layer = _layer(g, x)
    match g.randrange(3):
        case 0:
            then = subgraph(g, lambda: layer(state)[::-1])
            otherwise = subgraph(g, lambda: [state, g.add("Unsqueeze", x, [1])])
            results = g.add("If", flags(g), then_branch=then, else_branch=otherwise, outputs=2)
        case 1:
            body = subgraph(g, lambda _, go, old: [go, *layer(old)[::-1]], *COUNTER, state)
            results = g.add("Loop", trip_counts(g), None, state, body=body, outputs=2)
        case _:
            need(g.case.opset > 8)
            shifts = g.case.constant(g.data([2]))
            shift = g.case.value([y[0, ...] for y in shifts.arrays])
            body = subgraph(g, lambda old, by: layer(g.add("Add", old, by))[::-1], state, shift)
            results = g.add("Scan", state, shifts, body=body, num_scan_inputs=1, outputs=2)
    return g.choice([results[0], *results])
