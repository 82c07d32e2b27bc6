"""Gathers, scatters and sizes that depend on data, with the evenly spaced indices of `indices.py`."""

import numpy as np

from tests.fuzz.choices import step
from tests.fuzz.evaluation import RUNS
from tests.fuzz.peer import need
from tests.fuzz.rounding import is_finite
from tests.fuzz.steps.movement import cut, views_of_views


def indices(g, x, axis, shapes):
    sizes, dtype = [y.shape[axis] for y in x.arrays], g.usually("int64", "int32")
    need(all(sizes))
    if len(set(map(tuple, shapes))) == 1 and g.chance(0.5):
        return g.case.constant(g.numbers.integers(-min(sizes), min(sizes), shapes[0], dtype))
    pairs = zip(sizes, shapes, strict=True)
    return g.case.value([np.asarray(g.numbers.integers(-n, n, shape, dtype)) for n, shape in pairs])


def _shapes(g):
    axes = [g.size([1, 2, 4, 9]) for _ in range(g.randrange(3))]
    return [tuple(sizes[run] for sizes in axes) for run in range(RUNS)]


@step(4)
def look_up(g, x):
    axis = g.axis(x)
    if g.chance(0.25):
        need(x.is_filled)
        return g.add("GatherElements", x, indices(g, x, axis, [y.shape for y in x.arrays]), axis=axis)
    return g.add("Gather", x, indices(g, x, axis, _shapes(g)), axis=axis)


@step()
def look_up_points(g, x):
    depth, shapes = g.axis(x) + 1, _shapes(g)
    need(x.is_filled)
    points = [
        g.numbers.integers(0, y.shape[:depth], (*shape, depth))
        for y, shape in zip(x.arrays, shapes, strict=True)
    ]
    points = g.case.value(points)
    found = g.add("GatherND", x, points)
    return found if g.flag() else g.add("ScatterND", x, points, g.twin(found), reduction="add")


@step(2)
def scatter(g, x):
    axis = g.axis(x)
    need(x.is_filled and is_finite(x.arrays) and x.dtype != bool and not g.has_nan)
    if g.chance(0.5):  # an index that is only expanded along the rows
        rows = indices(g, x, axis, [(*y.shape[:-1], 1) for y in x.arrays])
        where = g.add("Expand", rows, g.add("Shape", x))
    else:
        where = indices(g, x, axis, [y.shape for y in x.arrays])
    reduction = g.choice(["add", "max", "min"])
    return g.add("ScatterElements", x, where, g.choice([x, g.twin(x)]), axis=axis, reduction=reduction)


def _counting(g, x, axis):
    """Integers that count along an axis of `x`, or nearly."""
    length = g.add("Gather", g.add("Shape", x), axis)
    if g.chance(0.4):
        last = min(y.shape[axis] for y in x.arrays) - 1
        ramp = np.arange(g.randint(-2, 1), last + 1, g.choice([1, 2]))[:: g.choice([1, -1])].copy()
        ramp[-1:] = g.usually(ramp[-1:], 0)
        return g.case.constant(ramp)
    ramp = g.add("Range", g.choice([0, 0, 1]), length, g.choice([1, 1, 2]))
    match g.randrange(7):
        case 0:
            return g.add("Sub", ramp, g.choice([1, length]))
        case 1:
            return g.add("Sub", g.choice([-1, 0]), ramp)
        case 2:
            return g.add("Expand", g.add("Unsqueeze", ramp, [g.flag()]), g.choice([[1, 1], [2, 1, 1]]))
        case 3:
            return cut(g, ramp)
        case 4:
            table = g.add("Add", g.add("Unsqueeze", ramp, [1]), [[0, g.choice([0, -1])]])
            return views_of_views(g, table)
    return ramp


@step(3)
def look_up_evenly(g, x):
    axis = g.axis(x)
    return g.add("Gather", x, _counting(g, x, axis), axis=axis)


@step(2)
def mask_by_position(g, x):
    need(x.rank)
    length = g.add("Gather", g.add("Shape", x), -1)
    positions = g.add("Range", 0, length, 1)
    bound = g.choice([-1, 0, 1, length, g.add("Sub", length, 1), g.add("Add", positions, g.randint(-1, 1))])
    mask = g.either_order(g.choice(["Less", "LessOrEqual", "Greater", "GreaterOrEqual"]), positions, bound)
    return g.add("Where", mask, x, g.data((), x.dtype))


@step(2)
def compute_with_sizes(g, x):
    """Arithmetic on a shape is folded into symbolic dimensions, and then sets a slice."""
    axis = g.axis(x)
    size = g.add("Shape", x, start=axis, end=axis + 1)
    for _ in range(g.randint(1, 3)):
        operator = g.choice(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min"])
        size = g.add(operator, size, [g.choice([-3, -2, 1, 2, 3, 5])])
    return size if g.chance(0.3) else g.add("Slice", x, *g.sample([size, [g.randint(-2, 4)]], 2), [axis])


@step(2)
def filter_by_data(g, x):
    axis = g.axis(x)
    if x.rank < 3 and g.chance(0.3):
        return g.add("NonZero", x)
    flags = g.case.value([g.numbers.random(y.shape[axis]) < 0.7 for y in x.arrays])
    return g.add("Compress", x, flags, axis=axis)


@step()
def find_distinct(g, x):
    """Along an axis of a matrix it is interpreted, and splits the native code in two."""
    need(x.is_exact and x.is_filled and x.rank in (1, 2))
    fields = {"axis": g.axis(x)} if g.chance(0.7) else {}
    return g.choice(g.add("Unique", x, outputs=4, **fields))


@step()
def one_hot(g, x):
    x = g.suited(x, [1, 2, 3], ["int64"])
    x = g.add("Abs", x) if g.case.opset < 11 else x  # ONNX Runtime lets them count from the end too early
    return g.add("OneHot", x, g.choice([3, 7]), g.data([2]), axis=g.randint(-1, x.rank))


@step()
def reverse_sequences(g, x):
    need(x.rank > 1 and x.is_filled)
    time = g.flag()
    lengths = [g.numbers.integers(1, y.shape[time] + 1, y.shape[1 - time]) for y in x.arrays]
    return g.add("ReverseSequence", x, g.case.value(lengths), time_axis=time, batch_axis=1 - time)
