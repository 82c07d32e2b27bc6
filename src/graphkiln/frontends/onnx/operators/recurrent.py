"""GRU, LSTM and RNN: for each direction, one matmul over all the steps and then one recurrence."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators import activations
from graphkiln.frontends.onnx.operators.attribute_groups import grouping
from graphkiln.frontends.onnx.operators.cells import (
    Cell,
    GruCell,
    LinearBeforeResetCell,
    LstmCell,
    PlainCell,
    kept_narrow,
)
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder, recur
from graphkiln.ops.lowerings.operands import require_rank, require_within, transposed
from graphkiln.ops.shape_rules import common_dtype

_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The attributes that all three operators have."""

    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float = 0.0
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    hidden_size: int | None = None
    layout: Literal[0, 1] = 0


def _bind_activations(g: Builder, layer: Layer, defaults: Sequence[str]) -> list[list[partial[Value]]]:
    """The functions of each direction. Each that has an alpha or a beta takes the next one given.

    A list for one direction serves both. Any other short list repeats its last function.
    """
    names, count = layer.activations or defaults, len(defaults)
    functions = [partial(activations.by_name(name), g) for name in names]
    waiting = {"alpha": list(layer.activation_alpha), "beta": list(layer.activation_beta)}
    bound: list[partial[Value]] = []
    for position in range(2 * count):
        if position < len(names):
            function = functions[position]
        else:
            function = bound[position - count if len(names) == count else -1]
        takes = inspect.signature(function).parameters
        constants = {name: left.pop(0) for name, left in waiting.items() if left and name in takes}
        bound.append(partial(function, **constants))
    return [bound[:count], bound[count:]]


def _run_cell(
    g: Builder, cell: Cell, states: list[Value], x: Value, active: Value | None, reverse: bool, stack: bool
) -> tuple[Value, ...]:
    """The last states and then, if `stack`, every step's output. Where not `active`, a row stands still."""

    def step(*inputs: Value) -> Sequence[Value]:
        new = cell.step(*inputs[: len(states) + 1])
        output = new[0]
        if active is not None:
            output = g.where(inputs[-1], output, 0)
            new = tuple(g.where(inputs[-1], state, old) for state, old in zip(new, inputs, strict=False))
        return (*new, output) if stack else new

    return recur(g, step, states, [x] if active is None else [x, active], reverse=reverse)


def _active_steps(g: Builder, lengths: Value, x: Value) -> Value:
    steps, batch, _ = x.shape
    lengths = g.with_shape(g.cast(lengths, DType.INT64), [batch], "the sizes of sequence_lens and the batch")
    require_within(g, lengths, 0, steps, "a length in sequence_lens")
    return g.iota(steps)[:, None, None] < lengths[:, None]


def _layer(
    g: Builder,
    kind: type[Cell],
    extras: tuple[Any, ...],
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    node: NodeInfo,
    layer: Layer,
) -> list[Value | None]:
    if layer.clip < 0:
        raise ModelError(f"clip is {layer.clip}, but cannot be negative")
    reversals = _REVERSED[layer.direction]
    directions, batch_axis = len(reversals), 1 - layer.layout
    dtype = common_dtype(*(value.tensor for value in (x, w, r, b, *initial) if value is not None))

    depth, (sets, _, hidden) = require_rank(w, 3, "W")[2], require_rank(r, 3, "R")
    g.same_size(directions, sets, "the counts of directions in direction and in R")
    if layer.hidden_size is not None:
        hidden = g.same_size(layer.hidden_size, hidden, "hidden_size and the width of R")
    width, batch = kind.gates * hidden, require_rank(x, 3, "X")[batch_axis]
    r = g.with_shape(r, (directions, width, hidden), "the sizes of R and those that its width calls for")
    w = g.with_shape(w, (directions, width, depth), "the sizes of W and those that R calls for")
    if b is not None:
        b = g.widen(g.with_shape(b, (directions, 2 * width), "the sizes of B and those that R calls for"))
    x = g.move_axis(x, batch_axis, 1)

    def checked(state: Value | None) -> Value:
        if state is None:
            return g.full((directions, batch, hidden), 0, dtype.wide)
        require_rank(state, 3, "an initial state")
        what = "the sizes of an initial state and those that X and R call for"
        return g.widen(g.with_shape(g.move_axis(state, batch_axis, 1), (directions, batch, hidden), what))

    states = [checked(state) for state in initial]
    active = None if lengths is None else _active_steps(g, lengths, x)
    functions = _bind_activations(g, layer, kind.default_activations)

    cells, projected = [], []
    for d in range(directions):
        biases = None if b is None else (g.narrow(b[d], 0, 0, width), g.narrow(b[d], 0, width, width))
        cells.append(kind(g, d, transposed(g, r[d]), biases, functions[d], layer.clip, *extras))
        product = g.matmul(x, kept_narrow(g, transposed(g, w[d])), dtype.wide)
        projected.append(product + cells[d].hoisted_bias(*biases) if biases else product)
    stack = node.outputs[0]
    results = [
        _run_cell(g, cells[d], [state[d] for state in states], projected[d], active, reverse, stack)
        for d, reverse in enumerate(reversals)
    ]

    joined = [g.cast(g.stack(parts, -3), dtype) for parts in zip(*results, strict=True)]
    if layer.layout:
        joined = [g.move_axis(value, -2, 0) for value in joined]
    return [joined[-1] if stack else None, *joined[: len(states)]]


@importer("RNN")
@grouping("layer", Layer)
def rnn(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    node: NodeInfo,
    layer: Layer,
) -> list[Value | None]:
    return _layer(g, PlainCell, (), x, w, r, b, lengths, [h], node, layer)


@importer("GRU")
@grouping("layer", Layer)
def gru(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    node: NodeInfo,
    linear_before_reset: int = 0,
    layer: Layer,
) -> list[Value | None]:
    kind = LinearBeforeResetCell if linear_before_reset else GruCell
    return _layer(g, kind, (), x, w, r, b, lengths, [h], node, layer)


@importer("LSTM")
@grouping("layer", Layer)
def lstm(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    node: NodeInfo,
    input_forget: int = 0,
    layer: Layer,
) -> list[Value | None]:
    if peepholes is not None:
        directions, _, hidden = require_rank(r, 3, "R")
        what = "the sizes of P and those that R calls for"
        peepholes = g.widen(g.with_shape(peepholes, (directions, 3 * hidden), what))
    return _layer(g, LstmCell, (peepholes, input_forget), x, w, r, b, lengths, [h, c], node, layer)
