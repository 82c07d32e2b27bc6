"""Builds the IR's loop, for trips that can all share one body."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.merging import FreshSizes, local_symbols, merge
from graphkiln.frontends.onnx.operators.optionals import get_element
from graphkiln.frontends.onnx.sizes import one_size, settled
from graphkiln.ir import Dim, OptionalType, ReadSizes, Symbol, TensorType, Type, Value, dims
from graphkiln.ir.scope import Scope
from graphkiln.ops import Builder, Loop
from graphkiln.ops.control import COUNT

Step = Callable[..., Sequence[Value]]  # from `(iteration, *carried)` to `(condition, *carried, *slices)`


class Remainder(NamedTuple):
    """A loop, from the trip numbered `done` on."""

    step: Step
    limit: Value
    condition: Value
    carried: Sequence[Value]
    is_loop_node: bool = False  # then its body may make sizes from the counter, and gives a condition
    done: int = 0

    def checked_step(self, iteration: Value, carried: Sequence[Value]) -> list[Value]:
        outputs = list(self.step(iteration, *carried))
        if len(outputs) <= len(carried):
            raise ModelError(f"its body gives back {len(outputs) - 1} of the {len(carried)} carried values")
        return outputs


def roll(g: Builder, loop: Remainder, varying: set[Any]) -> list[Value]:
    """`varying` gathers each (carried value, axis) whose size changes between iterations."""
    limit = loop.limit - loop.done if loop.done else loop.limit
    scope, outputs = _settle_body(g, loop, varying)
    local, fresh = local_symbols(scope), FreshSizes()
    carried = [merge(x.type, x.type, local, fresh.for_pair) for x in scope.inputs[1:]]
    length = _trip_count(g, limit, loop.condition, outputs[0])
    stacked = []
    for position, part in enumerate(outputs[1 + len(carried) :]):
        # With no iterations these sizes are 0, so they cannot share the symbols of carried ones.
        sizes = [d if local.isdisjoint(dims.symbols_of(d)) else fresh[position, d] for d in part.shape]
        stacked.append(TensorType(part.dtype, (fresh["trips"] if length is None else length, *sizes)))
    gives_optional = [isinstance(value.type, OptionalType) for value in outputs[1:]]
    captures = scope.captures(outputs)
    op = Loop((*carried, *stacked), fresh.symbols, scope.close(outputs, captures), len(carried))
    results = g.emit_all(op, limit, loop.condition, *loop.carried, *captures)
    return [x if stays else get_element(g, x) for x, stays in zip(results, gives_optional, strict=True)]


def _settle_body(g: Builder, loop: Remainder, varying: set[Any]) -> tuple[Scope, list[Value]]:
    """Import the body with ever more general carried types, until what it gives fits what it takes."""
    sizes, types = FreshSizes(), [value.type for value in loop.carried]
    limit = one_size(g, loop.limit) if loop.is_loop_node else None
    first_inputs = [g.constant(0), *loop.carried]

    def widen(position: int, have: Type, got: Type, local: set[Symbol]) -> Type:
        try:
            return merge(have, got, local, lambda axis, a, b: sizes[position, axis])
        except ModelError as error:
            raise type(error)(f"carried value {position} changes between iterations: {error}") from None

    for position, x in enumerate(types):
        if isinstance(x, TensorType):
            shape = (sizes[position, i] if (position, i) in varying else d for i, d in enumerate(x.shape))
            types[position] = TensorType(x.dtype, tuple(shape))
    while True:
        with g.subgraph() as scope:
            scope.first_inputs = first_inputs
            trip, carried = g.input(COUNT, binds=sizes.symbols), [g.input(x) for x in types]
            trip = trip + loop.done if loop.done else trip
            trip = trip if limit is None else _as_size(g, trip, loop.done, limit)
            outputs = loop.checked_step(trip, carried)
        local = local_symbols(scope)
        wider = [widen(i, x, outputs[1 + i].type, local) for i, x in enumerate(types)]
        varying.update(sizes)
        if wider == types:
            return scope, outputs
        types = wider


def _as_size(g: Builder, trip: Value, first: int, limit: Dim) -> Value:
    """The counter as a symbol, so that the size of `x[i : i + 1]` can be proved."""
    counter = Symbol("trip", first, min(max(dims.bounds(limit)[1] - 1, first), dims.MAX_SIZE), late=True)
    g.emit_all(ReadSizes((counter,)), g.reshape(trip, (1,)))
    g.scopes[-1].counter = counter, limit
    return g.constant(counter)


def _trip_count(g: Builder, limit: Value, *conditions: Value) -> Dim | None:
    if not all(condition.data is not None and condition.data for condition in conditions):
        return None
    count = dims.maximum(one_size(g, limit), 0)
    return None if dims.bounds(count)[0] > dims.MAX_SIZE else settled(g, count)
