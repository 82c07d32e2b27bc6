"""Attention, as one operator and in the pieces that `attention.py` looks for."""

import numpy as np

from tests.fuzz.choices import step
from tests.fuzz.evaluation import RUNS
from tests.fuzz.peer import need
from tests.fuzz.steps.arithmetic import convert
from tests.fuzz.steps.movement import cut


def _keys_and_values(g, q, heads):
    """`heads` takes the place of the last batch axis."""
    lengths, widths = g.size([1, 3, 8, 17, 40, 150, 300]), (g.choice([1, 5, 16, 24]),) * RUNS
    batches = [(*x.shape[:-3], heads) if heads else x.shape[:-2] for x in q.arrays]
    return [
        g.fed([(*batch, n, size) for batch, n, size in zip(batches, lengths, sizes, strict=True)], q.dtype)
        for sizes in ([x.shape[-1] for x in q.arrays], widths)
    ]


def _repeat_heads(g, x, times):
    axis = x.rank - 3
    place = axis + g.usually(1, 0)
    copies = g.add("Expand", g.add("Unsqueeze", x, [place]), [times, *[1] * (x.rank - place)])
    return g.add("Reshape", copies, g.shape_with(x, axis, [x.shape[axis] * times]), allowzero=1)


def _adjusted(g, scores):
    match g.randrange(6):
        case 0:
            return g.add("Mul", scores, g.number(scores, 0.125))
        case 1:
            return g.add("Add", scores, g.partner(scores))
        case 2:
            return g.add("Tanh", scores)
        case 3:
            hidden = g.number(scores, g.choice([-np.inf, -100]))
            start = g.choice([0, -1, -2])
            mask = g.fed([y.shape[start:] for y in scores.arrays], "bool")
            return g.add("Where", mask, scores, hidden)
        case 4:
            causal = g.add("Trilu", g.add("Expand", True, g.add("Shape", scores, start=-2)), upper=0)
            return g.add("Where", causal, scores, g.number(scores, -np.inf))
    return scores


@step(5)
def attend_in_pieces(g, q):
    q = g.suited(q, [2, 3, 4])
    heads = q.shape[-3] if q.rank > 2 else None
    if isinstance(heads, int) and heads % 2 == 0 and heads and g.chance(0.6):
        k, v = (_repeat_heads(g, x, 2) for x in _keys_and_values(g, q, heads // 2))
    else:
        k, v = (g.twin(q), q) if g.chance(0.3) else _keys_and_values(g, q, heads and g.usually(None, 1))
    q, k = (g.add(g.choice(["Mul", "Div"]), x, g.number(x, 0.5)) if g.chance(0.3) else x for x in (q, k))
    scores = g.add("MatMul", q, g.swap_last_axes(k))
    for _ in range(g.randrange(3)):
        scores = _adjusted(g, scores)
    scores = convert(g, scores, "float32") if g.chance(0.15) else scores
    weights = convert(g, g.add("Softmax", scores, axis=g.usually(-1, -2)), q.dtype)
    if g.chance(0.3):
        weights = g.add("Where", g.add("IsNaN", weights), g.number(q, g.usually(0, 1)), weights)
    if q.rank == 4 and v.shape[:2] == q.shape[:2] and q.is_filled and g.chance(0.3):
        weights, v = (g.add("Reshape", x, g.shape_with(x, 0, [-1], replaced=2)) for x in (weights, v))
    result = g.add("MatMul", weights, v)
    return cut(g, result) if g.chance(0.25) else result


@step(2)
def attend(g, q):
    q = g.suited(q, [4])
    heads = q.shape[1]
    need(isinstance(heads, int) and q.is_filled)
    k, v = _keys_and_values(g, q, g.choice([n for n in (1, 2, heads) if heads % n == 0]))
    need(k.is_filled)
    shapes = [(x.shape[2], y.shape[2]) for x, y in zip(q.arrays, k.arrays, strict=True)]
    mask = g.fed(shapes, q.dtype) if g.chance(0.4) else None
    return g.add("Attention", q, k, v, mask, is_causal=g.flag(), softcap=g.usually(0.0, 2.0))
