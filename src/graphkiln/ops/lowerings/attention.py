"""Attention with heads, masks and a past. Heads are `[batch, heads, positions, features]`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, DType, Operand, Value
from graphkiln.ops.attention import attend
from graphkiln.ops.builder import Builder
from graphkiln.ops.lowerings.operands import broadcast_into, require_rank, transposed
from graphkiln.ops.normalisation import Softmax


def split_heads(g: Builder, x: Value, heads: int) -> Value:
    """From `[batch, positions, heads * features]`, unless `x` is split already."""
    if x.rank == 4:
        return x
    batch, positions, width = require_rank(x, 3)
    if heads < 1:
        raise ModelError("an input of rank 3 needs a positive number of heads")
    g.require(width % heads, "==", 0, "a width of {} does not divide into {} heads", width, heads)
    return g.move_axis(g.reshape(x, (batch, positions, heads, width // heads)), 2, 1)


def join_heads(g: Builder, x: Value) -> Value:
    batch, heads, positions, features = x.shape
    return g.reshape(g.move_axis(x, 1, 2), (batch, positions, heads * features))


def after_past(g: Builder, x: Value, past: Value | None) -> Value:
    return x if past is None else g.concat([past, x], 2)


def within_reach(g: Builder, queries: Dim, keys: Dim, offset: Operand, left: int, right: int) -> list[Value]:
    """Query `i` is at position `i + offset`, and sees so far to each side. A negative reach has no end."""
    at, key = g.iota(queries)[:, None] + offset, g.iota(keys)
    conditions = []
    if left >= 0:
        conditions.append(at - left <= key)
    if right >= 0:
        conditions.append(key <= at + right)
    return conditions


def per_batch(g: Builder, x: Value, batch: Dim, what: str) -> Value:
    """A vector of integers, to broadcast against scores."""
    x = g.with_shape(g.flatten(x), [batch], f"the length of {what} and the batch")
    return g.cast(x, DType.INT64)[:, None, None, None]


def agreeing(g: Builder, q: Value, k: Value, v: Value) -> tuple[Value, Value, Value]:
    """Checked against each other, and typed so that equal sizes are the same dimension."""
    batch, heads, _, features = require_rank(q, 4, "the queries")
    _, groups, keys, _ = require_rank(k, 4, "the keys")
    groups, heads = g.assume(groups), g.assume(heads)
    if groups < 1 or heads % groups:
        raise ModelError(f"{heads} query heads cannot share {groups} key heads")
    features = g.assume(features)
    q = g.with_shape(q, (batch, heads, q.shape[2], features))
    k = g.with_shape(k, (batch, groups, keys, features), "the sizes of the keys and the queries")
    v = g.with_shape(v, (batch, groups, keys, v.shape[-1]), "the sizes of the values and the keys")
    return q, k, g.cast(v, q.dtype)


def repeat_heads(g: Builder, x: Value, heads: Dim) -> Value:
    batch, groups, *rest = x.shape
    repeated = g.broadcast(x[:, :, None], (batch, groups, heads // groups, *rest))
    return g.reshape(repeated, (batch, heads, *rest))


@dataclass(frozen=True)
class Scoring:
    """What is done to the scores, in this order. Tensors broadcast to `[batch, heads, queries, keys]`."""

    scale: float | None = None
    softcap: float = 0.0
    biases: Sequence[Value] = ()
    allowed: Sequence[Value] = ()
    may_mask_all: bool = False  # a query that sees no key then gives zeros

    def attend(self, g: Builder, q: Value, k: Value, v: Value) -> Value:
        q, k, v = agreeing(g, q, k, v)
        (batch, heads, queries, _), (_, groups, keys, features) = q.shape, v.shape

        def grouped(x: Value) -> Value:
            """Query heads that share a key head get an axis of their own, along which keys broadcast."""
            if heads == groups:
                return x
            split = (groups, x.shape[1] // groups) if x.shape[1] != 1 else (1, 1)
            return g.reshape(x, (x.shape[0], *split, *x.shape[2:]))

        def adjust(scores: Value) -> Value:
            shape = batch, heads, queries, keys
            return self._stages(g, scores, q, lambda x: grouped(broadcast_into(g, x, shape)))[-1]

        y = attend(g, grouped(q), grouped(k), grouped(v), adjust, zero_nan=self.may_mask_all)
        return g.reshape(y, (batch, heads, queries, features))

    def scores(self, g: Builder, q: Value, k: Value, stage: int) -> Value:
        """For a node that gives them as an output: scaled, capped, masked, or after the softmax."""
        q, k, _ = agreeing(g, q, k, k)
        product = g.matmul(q, transposed(g, repeat_heads(g, k, q.shape[1])), q.dtype.wide)
        stages = self._stages(g, product, q, lambda x: broadcast_into(g, x, product.shape))
        weights = g.emit(Softmax(3), stages[-1])
        if self.may_mask_all:
            weights = g.where(g.apply("isnan", weights), 0, weights)
        return g.cast([*stages, weights][stage], q.dtype)

    def scaled(self, g: Builder, scores: Value, q: Value) -> Value:
        return scores * (max(g.assume(q.shape[-1]), 1) ** -0.5 if self.scale is None else self.scale)

    def _stages(self, g: Builder, scores: Value, q: Value, fit: Callable[[Value], Value]) -> list[Value]:
        scaled = self.scaled(g, scores, q)
        capped = g.apply("tanh", scaled / self.softcap) * self.softcap if self.softcap > 0 else scaled
        masked = sum((fit(g.cast(bias, scores.dtype)) for bias in self.biases), capped)
        if self.allowed:
            masked = g.where(reduce(operator.and_, map(fit, self.allowed)), masked, -math.inf)
        return [scaled, capped, masked]
