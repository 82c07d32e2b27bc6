"""Steps that come after a sequence model: banning repeats, and aligning Whisper's tokens with time."""

from __future__ import annotations

import math

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.loops import repeat
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.ir import DType, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import flipped, pad_axis, require_positive, require_rank, require_within

_DIAGONAL, _DOWN, _RIGHT = range(3)  # the move by which the cheapest path enters a cell


@microsoft("NGramRepeatBlock")
def block_repeats(g: Builder, tokens: Value, scores: Value, *, ngram_size: int) -> Value:
    """Gives a score of -inf to each token that would complete an n-gram for the second time."""
    require_positive(ngram_size=ngram_size)
    batch, vocabulary = require_rank(scores, 2, "scores")
    length = require_rank(tokens, 2, "input_ids")[1]
    tokens = g.with_shape(tokens, (batch, length), "the batch sizes")
    count, prefix = dims.maximum(length - ngram_size + 1, 0), dims.minimum(ngram_size - 1, length)
    earlier = g.gather(tokens, 1, g.iota(count)[:, None] + g.iota(prefix))
    differs = ~g.apply("eq", earlier, g.narrow(tokens, 1, length - prefix, prefix)[:, None])
    repeats = g.reduce("add", g.cast(differs, DType.INT64), [2])[..., 0] < 1
    banned = g.where(repeats, g.narrow(tokens, 1, prefix, count), 0)
    require_within(g, banned, 0, vocabulary - 1, "a token")
    nothing = g.full(scores.shape, False, DType.BOOL)
    is_banned = g.scatter(nothing, 0, [g.positions(banned.shape, 0), banned], repeats, "max")
    return g.where(is_banned, -math.inf, scores)


@microsoft("DynamicTimeWarping")
def warp_time(g: Builder, costs: Value) -> Value:
    """The rows and the columns of the cheapest path from the first cell to the last."""
    if costs.rank not in (2, 3):
        raise ModelError(f"the input must have rank 2 or 3, but is {costs.type}")
    costs = g.squeeze(costs, range(costs.rank - 2))
    rows, columns = costs.shape
    g.require(1, "<=", rows * columns, "there is no path through an empty matrix")
    moves = _cheapest_moves(g, costs)

    def step_back(_: Value, row: Value, column: Value) -> list[Value]:
        move = g.gather(moves, 0, row + column, row)
        goes_up = (row > 0) & ((move < _RIGHT) | (column < 1))
        goes_left = (column > 0) & (~g.apply("eq", move, _DOWN) | (row < 1))
        earlier = row - g.cast(goes_up, DType.INT64), column - g.cast(goes_left, DType.INT64)
        return [goes_up | goes_left, *earlier, g.stack([row, column], 0)]

    last = g.constant(rows - 1), g.constant(columns - 1)
    *_, path = repeat(g, g.constant(rows + columns), step_back, last)
    return g.cast(g.move_axis(flipped(g, path, 0), 0, 1), DType.INT32)


def _cheapest_moves(g: Builder, costs: Value) -> Value:
    """By `[row + column, row]`. The cells of such a diagonal need only the two diagonals before it."""
    rows, columns = costs.shape

    def advance(diagonal: Value, older: Value, newer: Value) -> list[Value]:
        row = g.iota(rows)
        column = diagonal - row
        corner, above = (pad_axis(g, totals, 0, 1, -1, math.inf) for totals in (older, newer))
        corner = g.where((diagonal < 1) & (row < 1), 0, corner)
        # A tie goes to the right, even where that is dearer, as in Whisper.
        is_diagonal, is_down = (corner < above) & (corner < newer), (above < corner) & (above < newer)
        cheapest = g.where(is_diagonal, corner, g.where(is_down, above, newer))
        totals = cheapest + g.gather(costs, 0, row, g.clip(column, 0, columns - 1))
        move = g.where(is_diagonal, _DIAGONAL, g.where(is_down, g.constant(_DOWN, DType.INT8), _RIGHT))
        return [g.constant(True), newer, g.where((column >= 0) & (column < columns), totals, math.inf), move]

    unreached = g.full([rows], math.inf, costs.dtype)
    return repeat(g, g.constant(rows + columns - 1), advance, [unreached, unreached])[-1]
