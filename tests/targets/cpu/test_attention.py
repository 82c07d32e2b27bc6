import numpy as np
import pytest

from graphkiln.ops import Softmax
from tests.graphs import agrees, kinds, normal

LENGTHS = [
    {"q": q, "k": k} for q, k in [(1, 1), (1, 300), (3, 17), (4, 4), (37, 133), (70, 5), (130, 280), (5, 0)]
]


def attend(g, q, k, v, adjust, *, zero_nan=False):
    weights = g.emit(Softmax(q.rank - 1), adjust(q @ g.move_axis(k, -1, -2)))
    return (g.where(g.apply("isnan", weights), 0, weights) if zero_nan else weights) @ v


@pytest.mark.parametrize(("depth", "features"), [(32, 32), (13, 70)])
def test_one_kernel_serves_every_length_with_heads_that_share_keys(cpu, depth, features):
    def build(g, q, k, v, bias):
        return attend(g, q, k, v, lambda scores: scores * 0.2 + bias)

    shapes = (2, 3, "q", depth), (2, 1, "k", depth), (2, 1, "k", features), (2, 1, 1, "k")
    assert kinds(agrees(build, *shapes, sizes=LENGTHS, cpu=cpu)) == ["FlashAttention"]


def test_a_causal_mask_takes_no_memory(cpu):
    def build(g, q, k, v):
        visible = g.iota(k.shape[1])[None] <= g.iota(q.shape[1])[:, None] + (k.shape[1] - q.shape[1])
        return attend(g, q, k, v, lambda scores: g.where(visible, scores, -np.inf), zero_nan=True)

    code = agrees(build, (2, "q", 16), (2, "k", 16), (2, "k", 16), sizes=LENGTHS, cpu=cpu)
    assert kinds(code) == ["FlashAttention"]


@pytest.mark.parametrize("zero_nan", [False, True])
@pytest.mark.parametrize("queries", [3, 20])
def test_rows_that_are_masked_wholly_or_for_a_whole_block(queries, zero_nan):
    mask = normal(queries, 300)
    mask[0], mask[1, :200], mask[2, 250] = -np.inf, -np.inf, np.nan

    def build(g, q, k, v, mask):
        return attend(g, q, k, v, lambda scores: scores + mask, zero_nan=zero_nan)

    assert "FlashAttention" in kinds(agrees(build, (queries, 8), (300, 8), (300, 8), mask))
