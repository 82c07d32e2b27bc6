"""Branches, loops and scans. Their subgraphs hold any steps, and some of their results are never read."""

import numpy as np

from tests.fuzz.choices import step
from tests.fuzz.evaluation import RUNS
from tests.fuzz.peer import need
from tests.fuzz.steps.arithmetic import binary, convert, unary
from tests.fuzz.steps.movement import transpose
from tests.fuzz.subgraphs import COUNTER, grown, of_one_rank, subgraph
from tests.onnx_models import graph, node, tensor

_MAX_SCANNED = 5  # slices, each of which has every node of the body evaluated


def flags(g):
    return g.case.value([np.array(flag) for flag in g.sample([True, False, g.chance(0.5)], RUNS)])


def trip_counts(g, least=1, most=(3,) * RUNS):
    if g.chance(0.25):
        return g.case.constant(g.randint(least, min(most)))
    return g.case.value(
        [np.array(min(n, top)) for n, top in zip(g.sample([least, 2, 3], RUNS), most, strict=True)]
    )


def is_before(g, i, trip):
    """Old opsets compare only floats."""
    return (
        g.add("Less", i, trip) if g.case.opset > 8 else g.add("Less", convert(g, i, "float32"), float(trip))
    )


def _reshaped(g, x, outer):
    """It keeps the rank, and may change the shape or capture a value from outside."""
    match g.randrange(5):
        case 0:
            return g.add("Max", x, g.partner(outer))
        case 1:
            # ONNX Runtime does not check the shape of an empty part of a Concat, so such parts must agree.
            return g.add("Concat", x, outer if outer.is_filled else x, axis=g.axis(x))
        case 2:
            return transpose(g, x)
        case 3:
            return g.add("Slice", x, [-2], [99], [g.axis(x)])
    return g.add("Identity", x)


def _updated(g, old, y):
    """A state of the old one's type and shape, which depends on `y` if that is easily done."""
    if y is not old and (y.dtype, y.shape) == (old.dtype, old.shape):
        return y
    if y.dtype == old.dtype and g.flag():
        return g.add("Sub", old, g.add("ReduceSum", y, keepdims=0))
    new = g.choice([unary, binary])(g, old)
    need((new.dtype, new.shape) == (old.dtype, old.shape))
    return new


def _some_of(g, results):
    """One result. The others are never read, unless a later step picks them up."""
    return of_one_rank(g, g.choice(results))


@step(3)
def branch(g, x):
    dtypes = []

    def side():
        results = [grown(g, x, 1), g.choice([x, _reshaped(g, x, x)])] if g.chance(0.7) else [x, x]
        dtypes.append(results[0].dtype)
        first = results[0] if dtypes[0] == dtypes[-1] else convert(g, results[0], dtypes[0])
        return [first, results[1]]

    sides = dict(
        zip(g.sample(["then_branch", "else_branch"], 2), (subgraph(g, side) for _ in "ab"), strict=True)
    )
    return _some_of(g, g.add("If", flags(g), outputs=2, **sides))


@step(2)
def loop(g, x):
    """Two carried values, which may change places, and a stacked one."""

    def body(i, go, a, b):
        y = grown(g, g.add("Add", a, convert(g, i, a.dtype)) if g.chance(0.2) else a, 1)
        new = [_updated(g, a, y), g.choice([a, b])]
        return [is_before(g, i, g.choice([1, 2])) if may_stop else go, *g.sample(new, 2), y][: 3 + stacks]

    may_stop, stacks = g.chance(0.4), g.chance(0.7)
    carried = x, g.choice([x, g.twin(x)])
    limit = None if may_stop and g.chance(0.3) else trip_counts(g, least=int(stacks))
    start = g.choice([True, True if stacks else flags(g), True if may_stop else None])
    inside = subgraph(g, body, *COUNTER, *carried)
    return _some_of(g, g.add("Loop", limit, start, *carried, body=inside, outputs=2 + stacks))


@step(2)
def loop_that_changes_sizes(g, x):
    def body(i, _, old):
        if g.chance(0.4):
            sides = [subgraph(g, lambda: [_reshaped(g, old, x)]) for _ in range(2)]
            new = g.add("If", is_before(g, i, 1), then_branch=sides[0], else_branch=sides[1])
        else:
            new = _reshaped(g, old, x)
        part = g.add("Flatten", g.choice([old, new]), axis=0) if g.flag() else _reshaped(g, x, x)
        return [is_before(g, i, g.choice([1, 9])), new, part]

    return g.choice(g.add("Loop", trip_counts(g), True, x, body=subgraph(g, body, *COUNTER, x), outputs=2))


@step(2)
def scan(g, x):
    if g.case.opset == 8:
        return _scan_batch(g, x)
    axes = [axis for axis in range(x.rank) if all(0 < y.shape[axis] <= _MAX_SCANNED for y in x.arrays)]
    if not axes:
        axes = [g.axis(x)]
        x = g.add("Slice", x, [0], [3], axes)
    axis = g.choice(axes)
    need(all(y.shape[axis] for y in x.arrays))
    first, scanned = g.add("Gather", x, 0, axis=axis), [x, g.twin(x)][: g.randint(1, 2)]
    ranks = []

    def body(old, *slices):
        y = grown(g, g.add(g.choice(["Add", "Max"]), old, slices[0]) if g.flag() else slices[0], 1)
        # ONNX Runtime garbles a stacked result that is the body's own input.
        parts = [g.add("Identity", part) if part in slices else part for part in (y, slices[-1])]
        ranks.extend(part.rank for part in parts)
        return [_updated(g, old, y), *parts]

    layout = {
        "body": subgraph(g, body, first, *[first] * len(scanned)),
        "scan_input_axes": [axis - x.rank * (g.case.opset > 10 and g.flag())] * len(scanned),
        "scan_input_directions": [g.flag() for _ in scanned],
        "scan_output_axes": [g.randint(0, rank) for rank in ranks],
        "scan_output_directions": [g.flag() for _ in ranks],
    }
    state = g.choice([first, g.twin(first)])
    return _some_of(g, g.add("Scan", state, *scanned, num_scan_inputs=len(scanned), outputs=3, **layout))


def _scan_batch(g, x):
    """The first version has a batch axis, and a length for each of its rows."""
    need(x.rank > 1 and x.is_filled)
    old, row, new, part = (f"scan{len(g.case.values)}{role}" for role in ("old", "row", "new", "part"))
    state = g.fed([np.delete(y.shape, 1) for y in x.arrays], x.dtype)
    declared = dict.fromkeys([old, row], tensor(x.dtype, None))
    body = graph([node("Sub", [row, old], [new]), node("Neg", [new], [part])], declared, [new, part])
    lengths = g.case.value([g.numbers.integers(1, y.shape[1] + 1, len(y)) for y in x.arrays])
    fields = {"body": body, "num_scan_inputs": 1, "directions": [g.flag()]}
    return g.choice(g.add("Scan", g.choice([None, lengths]), state, x, outputs=2, **fields))
