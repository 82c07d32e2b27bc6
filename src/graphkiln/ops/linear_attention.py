"""Attention through a state of fixed size, which each token decays, corrects and reads."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.ir import TensorType, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.recurrence import recur
from graphkiln.ops.shape_rules import common_dtype


@dataclass(frozen=True)
class LinearAttention(Composite):
    """`LinearAttention(state, q, k, v, decay, rate)` gives the answers to `q`, and the last state.

    The state is `[batch, heads, depth, features]`. The others start with `[batch, tokens, heads]`, and end in
    `[readers, depth]`, `[depth]`, `[features]`, `[depth]` and `[1]`. For each token in turn:

        state *= decay
        state += outer(k, rate * (v - k @ state))    # without `corrects`, v is taken as it is
        answer = q @ state

    With `records`, a third result has the state after each token.
    """

    corrects: bool
    records: bool = False

    def infer(self, state: TensorType, *sequences: TensorType) -> tuple[TensorType, ...]:
        (batch, heads, depth, features), q = state.shape, sequences[0]
        leading, readers = (batch, q.shape[1], heads), q.shape[3]
        ends = (readers, depth), (depth,), (features,), (depth,), (1,)
        if [x.shape for x in sequences] != [(*leading, *end) for end in ends]:
            raise ModelError(f"a state of {state} does not suit {', '.join(map(str, sequences))}")
        dtype = common_dtype(state, *sequences)
        answers, states = (TensorType(dtype, (*leading, rows, features)) for rows in (readers, depth))
        return (answers, state, states)[: 2 + self.records]

    def decompose(self, g: Builder, state: Value, *sequences: Value) -> tuple[Value, ...]:
        def token(state: Value, q: Value, k: Value, v: Value, decay: Value, rate: Value) -> list[Value]:
            state = state * decay[..., None]
            if self.corrects:
                v = v - (k[:, :, None] @ state)[:, :, 0]
            state = state + k[..., None] * (rate * v)[:, :, None]
            return [state, q @ state, state][: 2 + self.records]

        last, *stacked = recur(g, token, [state], [g.move_axis(x, 1, 0) for x in sequences])
        answers, *states = (g.move_axis(x, 0, 1) for x in stacked)
        return answers, last, *states
