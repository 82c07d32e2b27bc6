"""Views of views, shared values and broadcasts, where the scheduler's index arithmetic is at stake."""

import os
import random

import numpy as np
import pytest

from graphkiln.ops import Softmax
from tests.graphs import agrees, normal

GRAPHS = int(os.environ.get("RANDOM_GRAPHS", "40"))


def step(g, rng, x, earlier):
    axis = rng.randrange(x.rank)
    size, alike = x.shape[axis], [y for y in earlier if y.shape == x.shape]
    match rng.randrange(14):
        case 0 | 1:
            return g.transpose(x, rng.sample(range(x.rank), x.rank))
        case 2 if axis > 0 and x.rank > 2:
            return g.reshape(x, (*x.shape[: axis - 1], x.shape[axis - 1] * size, *x.shape[axis + 1 :]))
        case 3 if isinstance(size, int) and size % 2 == 0 and x.rank < 5:
            return g.reshape(x, (*x.shape[:axis], *rng.sample([2, size // 2], 2), *x.shape[axis + 1 :]))
        case 4:
            return g.slice(x, axis, rng.choice([None, 1, -2]), None, rng.choice([1, 2, -1]))
        case 5:
            return g.concat([x, rng.choice(alike) * 2, *rng.choices(alike, k=rng.randrange(2))], axis)
        case 6:
            return g.pad(x, [rng.randrange(2) for _ in x.shape], [rng.randrange(2) for _ in x.shape], 0.5)
        case 7:
            return x - g.reduce("add", rng.choice(alike), rng.sample(range(x.rank), rng.randint(1, 2))) * 0.1
        case 8 if isinstance(size, int) and size:
            return g.gather(
                x, axis, g.constant([rng.randrange(-size, size) for _ in range(rng.randint(1, 6))])
            )
        case 9 | 10 if isinstance(x.shape[-1], int):
            return x @ g.constant(normal(x.shape[-1], rng.choice([1, 4, 18, 32])) / 3, x.dtype)
        case 11:
            return g.emit(Softmax(axis), x)
        case 12:
            return g.where(g.positions(x.shape, axis) < 2, x, rng.choice(alike))
    return g.apply("tanh", x + rng.choice(alike))


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph_agrees_with_the_interpreter(seed):
    rng = random.Random(seed)

    def build(g, x):
        values = [x]
        for _ in range(rng.randint(3, 12)):
            values.append(step(g, rng, rng.choice(values[-2:]), values))
        return [values[-1], *rng.sample(values, rng.randrange(3))]

    shape = tuple(rng.choice([1, 2, 3, 6, 20, "m", "n"]) for _ in range(rng.randint(2, 4)))
    sizes = [{"m": m, "n": n} for m, n in [(3, 5), (1, 18), (4, 0)]]
    agrees(build, shape, sizes=sizes, dtype=np.float64, tolerance=1e-9)
