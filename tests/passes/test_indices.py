import numpy as np
import pytest

from graphkiln.ir import DType
from graphkiln.ops import Scatter
from tests.passes.harness import N, optimised, tensor

ROWS = np.array([2, -1, 2, 0])


@pytest.mark.parametrize("combine", [None, "add"])
@pytest.mark.parametrize(
    ("rows", "columns", "indices_left"),
    [
        (ROWS[:, None, None], range(5), 1),
        (ROWS[:, None, None], range(4), 3),
        (ROWS[:, None, None], range(4, -1, -1), 3),
        ((ROWS[:, None, None] + np.arange(5)) % 5, range(5), 3),
        ((ROWS[:, None, None] + np.arange(3)[:, None]) % 5, range(5), 2),
    ],
)
def test_a_scatter_drops_the_indices_that_cover_whole_rows(rows, columns, indices_left, combine):
    shape = (len(ROWS), 3, len(columns))

    def scatter(g, x, updates, shift):
        chosen = g.constant(rows) + shift % 2
        indices = g.broadcast(chosen, shape), g.positions(shape, 1), g.constant(list(columns))
        return g.scatter(x, 1, indices, updates, combine)

    graph = optimised(scatter, tensor(N, 6, 3, 5), tensor(N, *shape), tensor(dtype=DType.INT64))
    (node,) = (node for node in graph.nodes if isinstance(node.op, Scatter))
    assert len(node.inputs) - 2 == indices_left
