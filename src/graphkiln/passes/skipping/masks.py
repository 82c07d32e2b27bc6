"""Which keys an attention can do without.

A mask is not matched by its spelling. Its *offsets* are what it makes of scores of 0, and each run computes
them. A key weighs nothing if its offset lies further below the highest than any scores could make up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Graph, Node, Symbol, TensorType, Value
from graphkiln.ops import Attention, Builder, Cast, Gather, MatMul, View
from graphkiln.passes.matching import function_of, input_of, operands_of, scaling
from graphkiln.passes.skipping.bounds import RowNorms
from graphkiln.passes.skipping.rows import Grid

LEAST_PENALTY = 1000.0  # a mask takes more than this off a score, and a learnt bias less
_UNBRIDGEABLE = 1e29  # no real score comes near it. The attention kernel assumes the same.
_UNDERFLOW = 750.0  # exp(-750) is 0 even in float64
_MOST_PENALTIES = 16  # in a constant: a larger one is a table or a weight
_MAX_BIAS_STEPS = 12  # between a product and the scores that it is added to


class Dependence:
    """What each value of a graph comes from."""

    def __init__(self, graph: Graph) -> None:
        self.on_inputs = set(graph.inputs)  # on their elements, and not only their sizes
        self.on_attention: set[Value] = set()
        self.after_attention: set[Node] = set()
        self._on_floats = {x for x in graph.inputs if _is_float(x)}
        self._largest: dict[Value, float] = {}  # the largest number that is spelt out on the way to a value
        late: set[Symbol] = set()
        for node in graph.nodes:
            for values in (self.on_inputs, self._on_floats):
                if not values.isdisjoint(node.inputs):
                    values.update(node.outputs)
            is_after = not (self.on_attention.isdisjoint(node.inputs) and node.op.uses.isdisjoint(late))
            if is_after or isinstance(node.op, Attention) or not node.op.pure:
                self.after_attention.add(node)
                self.on_attention.update(node.outputs)
                late.update(node.op.defines)
            largest = max((self._largest.get(x, 0) for x in node.inputs), default=0)
            self._largest.update({x: max(largest, _magnitude(x)) for x in node.outputs})

    def is_early(self, x: Value) -> bool:
        """Whether it is data that a run can look at before any attention."""
        return x in self.on_inputs and x not in self.on_attention

    def mask_operands(self, g: Builder, attention: Node, copy: Callable[[Value], Value]) -> list[Value]:
        """A bias that is computed from the queries is no part of the mask, and so counts as 0."""
        return [
            g.constant(np.zeros((1,) * x.rank), x.dtype) if x in self.on_attention else copy(x)
            for x in attention.inputs[3:]
        ]

    def penalty(self, attention: Node) -> float:
        """At most what its mask takes off a score. 0 if no input masks each sequence's keys."""
        grid = Grid.of(attention)
        masks = [x for x in attention.inputs[3:] if self.is_early(x) and x.shape[-1] == grid.length != 1]
        if attention.output.rank < 3 or not any(x.shape[0] == grid.batch for x in masks):
            return 0
        inner = (_magnitude(step.output) for step in attention.op.adjust.nodes)
        largest = max([*inner, *(self._largest.get(x, 0) for x in masks)])
        if largest > LEAST_PENALTY:
            return largest
        return 0 if self._on_floats.isdisjoint(masks) else _UNBRIDGEABLE  # the caller's own additive mask


def _is_float(x: Value) -> bool:
    return isinstance(x.type, TensorType) and x.dtype.is_float


def _magnitude(x: Value) -> float:
    if x.data is None or x.data.size > _MOST_PENALTIES or not x.dtype.is_float:
        return 0
    return float(np.fmax.reduce(np.abs(x.data.astype(np.float64)), None, initial=0))


def safe_gap(attention: Node, dependence: Dependence, norms: RowNorms) -> float | None:
    """How far below the highest offset a key weighs exactly 0. None if the mask may not reach so far."""
    adjust = attention.op.adjust
    operands = zip(attention.inputs[3:], adjust.inputs[1:], strict=True)
    biases = {inner: x for x, inner in operands if x in dependence.on_attention}
    penalty, slope = dependence.penalty(attention), _slope(adjust, [adjust.inputs[0], *biases])
    if not penalty or slope is None or not all(map(_is_like_scores, biases.values())):
        return None
    if penalty > _UNBRIDGEABLE:
        return _UNBRIDGEABLE
    if biases:
        return None
    q, k = attention.inputs[:2]
    gap = 2 * slope * norms.bound(q) * norms.bound(k) + _UNDERFLOW
    if gap < penalty:
        return gap
    return _UNBRIDGEABLE if penalty == _UNBRIDGEABLE else None


def _is_like_scores(x: Value, steps: int = _MAX_BIAS_STEPS) -> bool:
    """Whether it is a sum of products, with no mask of its own."""
    if scaled := scaling(x):
        parts = [scaled[0]] if abs(scaled[1]) < LEAST_PENALTY else []
    else:
        parts = [moved] if (moved := input_of(x, (View, Gather))) else list(operands_of(x, "add"))
    if parts and steps:
        return all(_is_like_scores(part, steps - 1) for part in parts)
    return isinstance(x.producer.op, MatMul)


def _slope(adjust: Graph, raw: Sequence[Value]) -> float | None:
    """The most that an adjusted score moves when the raw ones move by 1."""
    slopes = dict.fromkeys(raw, 1.0)
    for node in adjust.nodes:
        if not (moving := [slopes[x] for x in node.inputs if x in slopes]):
            continue
        result = node.output
        if scaled := scaling(result):
            slopes[result] = moving[0] * abs(scaled[1])
        elif function_of(result) in ("add", "sub", "neg", "max", "min", "select", "tanh"):
            slopes[result] = sum(moving)
        elif isinstance(node.op, Cast) and result.dtype.is_float:
            slopes[result] = moving[0]
        else:
            return None
    return slopes.get(adjust.outputs[0])


class Offsets(NamedTuple):
    """The highest offsets of a mask, with the rank of the scores."""

    by_query: Value
    by_key: Value

    @staticmethod
    def of(g: Builder, attention: Attention, operands: Sequence[Value]) -> Offsets:
        """With a bias, the offsets are as many as the scores. Two zeros make two formulas, each with one
        reader, and so neither is stored.
        """
        scores = attention.adjust.inputs[0]
        zeros = (g.constant(np.full((1,) * scores.rank, zero), scores.dtype) for zero in (0.0, -0.0))
        first, second = (g.inline(attention.adjust, [zero, *operands])[0] for zero in zeros)
        return Offsets(g.reduce("max", first, [-1]), g.reduce("max", second, range(1, scores.rank - 1)))

    def seen_keys(self, g: Builder, gap: float, packs_queries: bool) -> tuple[Value, Value | None]:
        """The keys that may have weight, and the *blind* queries, which see none and so weigh hidden keys.

        Some masks blind each padded query. Its keys must not count unless that query does.
        """
        peaks, blind = self.by_query, None
        if packs_queries and peaks.shape[-2] != 1:
            sees = peaks > -gap
            blind = by_sequence(g, g.reduce("max", ~sees, range(1, sees.rank - 2)), -2)
            peaks = g.where(sees, peaks, math.inf)
        is_hidden = self.by_key < g.reduce("min", peaks, range(1, peaks.rank)) - gap  # false for NaN
        return by_sequence(g, ~is_hidden, -1), blind


def by_sequence(g: Builder, x: Value, axis: int) -> Value:
    """As `[batch, that axis]`. The others have size 1."""
    return g.reshape(x, (x.shape[0], x.shape[axis]))
