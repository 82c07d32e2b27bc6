"""One step of an RNN, a GRU or an LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphkiln.ir import DType, Value
from graphkiln.ops import Builder, View
from graphkiln.ops.quantisation import Dequantize


def kept_narrow(g: Builder, matrix: Value) -> Value:
    """A view of quantised weights is dequantised anew, here, so that its product can read the integers."""
    views, whole = [], matrix
    while isinstance(whole.producer.op, View):
        views.append(whole.producer.op)
        whole = whole.producer.inputs[0]
    op, parts = whole.producer.op, whole.producer.inputs
    if not (isinstance(op, Dequantize) and op.dtype is DType.FLOAT32) or any(view.uses for view in views):
        return matrix
    arrays = [
        x.data
        for x in parts
        if x.data is not None and (op.block == 1 or x is parts[0] or x.shape[op.axis] == 1)
    ]
    if len(arrays) < len(parts):
        return matrix
    arrays = list(np.broadcast_arrays(*arrays))
    for view in reversed(views):
        arrays = [view.evaluate(x) for x in arrays]
    codes, *parameters = arrays
    if not all((x == x[:1]).all() for x in parameters):  # only a whole column can be scaled after its sum
        return matrix
    return g.emit(Dequantize(op.dtype), g.constant(codes), *(g.constant(x[:1].copy()) for x in parameters))


@dataclass
class Cell:
    """One direction of a layer. `step(*states, projected input)` gives the next states, the output first."""

    gates: ClassVar[int]
    default_activations: ClassVar[tuple[str, ...]]
    step: ClassVar[Callable[..., tuple[Value, ...]]]

    g: Builder
    direction: int
    r: Value  # [hidden, gates * hidden]
    biases: tuple[Value, Value] | None  # of the input and of the state
    activations: Sequence[Callable[[Value], Value]]
    clip: float

    def hoisted_bias(self, of_input: Value, of_state: Value) -> Value:
        return of_input + of_state

    def part(self, x: Value, gate: int, count: int = 1) -> Value:
        hidden = self.r.shape[0]
        return self.g.narrow(x, -1, gate * hidden, count * hidden)

    def times(self, state: Value, weights: Value) -> Value:
        return self.g.matmul(state, kept_narrow(self.g, weights), state.dtype)

    def activate(self, which: int, x: Value) -> Value:
        return self.activations[which](self.g.clip(x, -self.clip, self.clip) if self.clip else x)


class PlainCell(Cell):
    gates, default_activations = 1, ("Tanh",)

    def step(self, h: Value, x: Value) -> tuple[Value, ...]:
        return (self.activate(0, x + self.times(h, self.r)),)


class GruCell(Cell):
    """The gates are update, reset and candidate."""

    gates, default_activations = 3, ("Sigmoid", "Tanh")

    def step(self, h: Value, x: Value) -> tuple[Value, ...]:
        update, reset = self.open_gates(x, self.times(h, self.part(self.r, 0, 2)))
        return self.blend(h, x, update, self.times(reset * h, self.part(self.r, 2)))

    def open_gates(self, x: Value, recurrent: Value) -> list[Value]:
        return [self.activate(0, self.part(x, gate) + self.part(recurrent, gate)) for gate in (0, 1)]

    def blend(self, h: Value, x: Value, update: Value, recalled: Value) -> tuple[Value, ...]:
        return ((1 - update) * self.activate(1, self.part(x, 2) + recalled) + update * h,)


class LinearBeforeResetCell(GruCell):
    """The reset gate scales a product and its bias: one matmul serves, but that bias stays in the loop."""

    def hoisted_bias(self, of_input: Value, of_state: Value) -> Value:
        return self.g.concat([self.part(of_input + of_state, 0, 2), self.part(of_input, 2)], 0)

    def step(self, h: Value, x: Value) -> tuple[Value, ...]:
        recurrent = self.times(h, self.r)
        update, reset = self.open_gates(x, recurrent)
        recalled = self.part(recurrent, 2)
        if self.biases:
            recalled = recalled + self.part(self.biases[1], 2)
        return self.blend(h, x, update, reset * recalled)


@dataclass
class LstmCell(Cell):
    """The gates are input, output, forget and candidate."""

    gates, default_activations = 4, ("Sigmoid", "Tanh", "Tanh")

    peepholes: Value | None
    input_forget: int

    def step(self, h: Value, c: Value, x: Value) -> tuple[Value, ...]:
        sums = x + self.times(h, self.r)

        def gate(which: int, seen: Value) -> Value:
            total = self.part(sums, which)
            if self.peepholes is not None:
                total = total + seen * self.part(self.peepholes[self.direction], which)
            return self.activate(0, total)

        admit = gate(0, c)
        keep = 1 - admit if self.input_forget else gate(2, c)
        c = keep * c + admit * self.activate(1, self.part(sums, 3))
        return gate(1, c) * self.activations[2](c), c
