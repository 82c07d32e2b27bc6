"""The loop inside a GRU, an LSTM or an RNN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.ir import Graph, Symbol, TensorType, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.control import counted_loop


@dataclass(frozen=True)
class Recurrence(Composite):
    """`Recurrence(*states, *sequences, *shared)` gives `(*last states, *stacked)`.

    States are `[batch, ...]`; sequences and stacked results are `[steps, batch, ...]`. The body maps
    `(*states, *slices, *shared)` to `(*states, *slices)` by matmuls, views and elementwise functions. Its
    batch size is a symbol of its own: rows are independent, so a target may run any few at a time.
    """

    body: Graph
    states: int
    sequences: int
    reverse: bool = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        states, sequences = inputs[: self.states], inputs[self.states : self.states + self.sequences]
        steps, batch = sequences[0].shape[:2]
        if any(x.shape[0] != batch for x in states) or any(x.shape[:2] != (steps, batch) for x in sequences):
            raise ModelError("the states and sequences of a recurrence differ in batch size or length")
        slices = self.body.outputs[self.states :]
        return (*states, *(TensorType(x.dtype, (steps, batch, *x.shape[1:])) for x in slices))

    def decompose(self, g: Builder, *inputs: Value) -> tuple[Value, ...]:
        states, shared = inputs[: self.states], inputs[self.states + self.sequences :]
        sequences = [x[::-1] if self.reverse else x for x in inputs[self.states :][: self.sequences]]

        def step(at: Value, *carried: Value) -> list[Value]:
            return g.inline(self.body, [*carried, *(g.gather(x, 0, at) for x in sequences), *shared])

        results = counted_loop(g, sequences[0].shape[0], step, *states)
        return (*results[: self.states], *(x[::-1] if self.reverse else x for x in results[self.states :]))


def recur(
    g: Builder,
    cell: Callable[..., Sequence[Value]],
    states: Sequence[Value],
    sequences: Sequence[Value],
    *,
    reverse: bool = False,
) -> tuple[Value, ...]:
    """Build a `Recurrence`. `cell(*states, *slices)` may read outer values that have no batch axis."""
    rows = Symbol("rows", late=True)
    with g.subgraph() as scope:
        inputs = [g.input(TensorType(x.dtype, (rows, *x.shape[1:])), binds=[rows]) for x in states]
        inputs += [g.input(TensorType(x.dtype, (rows, *x.shape[2:])), binds=[rows]) for x in sequences]
        outputs = cell(*inputs)
    captures = scope.captures(outputs)
    op = Recurrence(scope.close(outputs, captures), len(states), len(sequences), reverse)
    return g.emit_all(op, *states, *sequences, *captures)
