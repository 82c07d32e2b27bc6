"""Views, and views of views, with what `views.py` and `concats.py` look for."""

from contextlib import suppress

import numpy as np

from tests.fuzz.choices import TYPES, step
from tests.fuzz.evaluation import RUNS
from tests.fuzz.peer import Rejected, need

_END = 2**63 - 1
_RANGES = [
    *[(0, _END, 1), (1, _END, 1), (0, -1, 1), (-3, 99, 1), (0, 1, 1), (2, 5, 1), (-1, _END, 1)],
    *[(1, _END, 2), (0, _END, 3), (-1, -_END, -1), (5, 0, -2), (-2, -99, -3)],
]


@step(7)
def transpose(g, x):
    need(x.rank > 1)
    return g.add("Transpose", x, perm=g.sample(range(x.rank), x.rank))


@step(7)
def reshape(g, x):
    axis = g.axis(x)
    match g.randrange(7):
        case 0:
            return g.add("Flatten", x, axis=axis)
        case 1:
            return g.add("Unsqueeze", x, [axis])
        case 2:
            return g.add("Squeeze", x, [axis])
        case 3 | 4:
            need(x.is_filled)
            return g.add("Reshape", x, g.shape_with(x, axis, [-1], replaced=2))
    return split_axis(g, x, axis)


def split_axis(g, x, axis):
    size = x.shape[axis]
    need(isinstance(size, int))
    factor = g.choice([n for n in (1, 2, 3, 4) if size % n == 0][-2:])
    return g.add("Reshape", x, g.shape_with(x, axis, g.sample([factor, size // factor], 2)), allowzero=1)


@step(7)
def cut(g, x):
    axes = g.axes(x)[:2]
    if g.chance(0.15):
        return g.choice(g.add("Split", x, axis=axes[0], num_outputs=2, outputs=2))
    starts, ends, strides = map(list, zip(*g.choices(_RANGES, k=len(axes)), strict=True))
    starts = g.case.value([np.array(starts)] * RUNS, is_constant=g.chance(0.9))
    return g.add("Slice", x, starts, ends, axes, strides)


@step(3)
def repeat(g, x):
    match g.randrange(3):
        case 0 if x.rank:
            return g.add("Tile", x, g.choices([1, 1, 2, 3], k=x.rank))
        case 1:
            return g.add("Expand", g.partner(x), g.add("Shape", x))
    axis = g.randint(0, x.rank)
    return g.add("Expand", g.add("Unsqueeze", x, [axis]), [g.choice([2, 3]), *[1] * (x.rank - axis)])


@step(5)
def views_of_views(g, x):
    for _ in range(g.randint(2, 4)):
        with suppress(Rejected):
            x = g.choice([transpose, reshape, cut, repeat])(g, x)
    return x


@step(5)
def concat(g, x):
    axis = g.axis(x)

    def rest(y):
        return y.dtype, y.rank, y.shape[:axis], y.shape[axis + 1 :]

    sizes = zip(x.arrays, g.size(), strict=True)
    new = g.fed([(*y.shape[:axis], size, *y.shape[axis + 1 :]) for y, size in sizes], x.dtype)
    wanted = rest(new)
    fitting = [y for y in g.tensors() if y.rank == x.rank and y.shape and rest(y) == wanted]
    for _ in range(g.choice([1, 1, 2])):
        parts = [x, *g.choices(fitting, k=g.randint(1, 2))]
        x = g.add("Concat", *g.sample(parts, len(parts)), axis=axis)
    if g.chance(0.4):  # a slice in one part, or only just outside it
        start, size = (
            g.choice([0, parts[0].arrays[0].shape[axis]]) + g.randint(-1, 1),
            g.choice([1, 2, 3, -2]),
        )
        return g.add("Slice", x, [start], [start + size], [axis], [np.sign(size)])
    return x


@step(2)
def stack_and_merge(g, x):
    axis = g.randint(0, x.rank)
    parts = [g.add("Unsqueeze", y, [axis]) for y in (x, g.twin(x))]
    stacked = g.add("Concat", *parts, axis=axis)
    return reshape(g, transpose(g, stacked) if g.chance(0.7) else stacked)


@step(3)
def pad(g, x):
    mode = g.choice(["constant", "constant", "edge", "reflect", "wrap"])
    need(x.rank and (mode == "constant" or all(n > 2 for y in x.arrays for n in y.shape)))
    amounts = [0, 0, 0, 1, 2, *([-1] if mode == "constant" and g.chance(0.3) else [])]
    pads = g.case.value([np.array(g.choices(amounts, k=2 * x.rank))] * RUNS, is_constant=g.chance(0.9))
    need(all(min(y.shape) > 2 for y in x.arrays) or min(pads.arrays[0]) >= 0)
    return g.add("Pad", x, pads, g.data((), x.dtype) if g.chance(0.5) else None, mode=mode)


@step()
def triangle(g, x):
    return g.add("Trilu", x, g.randint(-2, 2), upper=g.flag())


@step()
def shuffle_pixels(g, x):
    x = g.suited(x, [4], TYPES)
    if g.chance(0.5):
        return g.add("SpaceToDepth", g.add("Tile", x, [1, 1, 2, 2]), blocksize=2)
    return g.add("DepthToSpace", g.add("Tile", x, [1, 4, 1, 1]), blocksize=2, mode=g.choice(["DCR", "CRD"]))
