"""The functions that rank profiles add to the language: a transformer's inputs, and scores across hits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa import functions
from graphkiln.frontends.vespa.cellwise import apply, choose
from graphkiln.frontends.vespa.functions import builtin, require_scalar
from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.named import DOCUMENTS, Named, hide, index_along, reveal, scalar
from graphkiln.frontends.vespa.reductions import ranks
from graphkiln.frontends.vespa.slicing import peek
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder

_BERT_START, _BERT_SEPARATOR = 101, 102
_USUAL_RANK_OFFSET = 60
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class _Tokens:
    """The layout `start, first.., separator, second.., separator, 0..` of sequences padded with zeros."""

    def __init__(self, g: Builder, length: Named, sequences: Sequence[Named]) -> None:
        size = length.value.data
        if size is None or length.axes or not float(size).is_integer():
            raise ModelError("the length of a token sequence must be a fixed whole number")
        if any(len(x.type.dimensions) != 1 or x.type.mapped for x in sequences):
            raise ModelError("a token sequence must have one dimension, which is indexed")
        self.g, self.type = g, Type.of("float", [("d0", 1), ("d1", int(size))])
        self.axes = hide(self.type)
        self.position = index_along(g, self.axes["d1"], int(size))
        self.starts = [scalar(g, 1)]  # of each sequence, and then of the padding
        for x in sequences:
            used = functions.reduce(g, apply(g, ">", x, scalar(g, 0)), "sum")
            self.starts.append(apply(g, "+", self.starts[-1], apply(g, "+", used, scalar(g, 1))))

    def before(self, end: Named) -> Named:
        return apply(self.g, "<", self.position, end)

    def tensor(self, cells: Named) -> Named:
        return reveal(self.g, cells, self.axes, self.type)


@builtin("customTokenInputIds")
def custom_token_ids(
    g: Builder, start: Named, separator: Named, length: Named, first: Named, *others: Named
) -> Named:
    tokens = _Tokens(g, length, [first, *others])
    ids = scalar(g, 0)
    stretches = list(zip([first, *others], tokens.starts, tokens.starts[1:], strict=False))
    for x, begin, end in reversed(stretches):
        own = peek(g, x, {x.type.names[0]: apply(g, "-", tokens.position, begin)})
        closed = choose(g, tokens.before(apply(g, "-", end, scalar(g, 1))), own, separator)
        ids = choose(g, tokens.before(end), closed, ids)
    return tokens.tensor(choose(g, tokens.before(tokens.starts[0]), start, ids))


@builtin("tokenInputIds")
def token_ids(g: Builder, length: Named, first: Named, *others: Named) -> Named:
    return custom_token_ids(g, scalar(g, _BERT_START), scalar(g, _BERT_SEPARATOR), length, first, *others)


@builtin("tokenTypeIds")
def token_types(g: Builder, length: Named, first: Named, *others: Named) -> Named:
    tokens = _Tokens(g, length, [first, *others])
    return tokens.tensor(apply(g, "-", tokens.before(tokens.starts[-1]), tokens.before(tokens.starts[1])))


@builtin("tokenAttentionMask")
def attention_mask(g: Builder, length: Named, first: Named, *others: Named) -> Named:
    tokens = _Tokens(g, length, [first, *others])
    return tokens.tensor(tokens.before(tokens.starts[-1]))


def _scores(g: Builder, x: Named) -> Value:
    if require_scalar(x, "a score").axes != (DOCUMENTS,):
        raise ModelError("this function compares documents, so it must depend on a feature in `batch`")
    return g.cast(x.value, DType.FLOAT64)


@builtin()
def normalize_linear(g: Builder, x: Named) -> Named:
    """The range leaves out NaN and what a float cannot hold. With no range, the other scores are 0.5."""
    scores = _scores(g, x)
    counts = g.apply("abs", scores) < _LARGEST_FLOAT
    low = g.reduce("min", g.where(counts, scores, math.inf), [0])
    high = g.reduce("max", g.where(counts, scores, -math.inf), [0])
    return Named(g.where(low < high, (scores - low) / (high - low), 0.5 + (scores - scores)), x.axes)


@builtin()
def reciprocal_rank(g: Builder, x: Named, offset: Named | None = None) -> Named:
    place = Named(ranks(g, -_scores(g, x)) + 1, x.axes)
    return apply(g, "/", scalar(g, 1), apply(g, "+", place, offset or scalar(g, _USUAL_RANK_OFFSET)))


@builtin()
def reciprocal_rank_fusion(g: Builder, first: Named, *others: Named) -> Named:
    return reduce(partial(apply, g, "+"), (reciprocal_rank(g, x) for x in (first, *others)))
