"""Loop, and `repeat`, with which other importers build the IR's one loop too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.lowering import Subgraph
from graphkiln.frontends.onnx.merging import FreshSizes, local_symbols, merge
from graphkiln.frontends.onnx.operators.branches import truth
from graphkiln.frontends.onnx.operators.optionals import get_element
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import one_size, scalar, settled
from graphkiln.ir import Dim, DType, OptionalType, Symbol, TensorType, Type, Value, dims
from graphkiln.ir.builder import Scope
from graphkiln.ops import Builder, Loop
from graphkiln.ops.control import COUNT

Step = Callable[..., Sequence[Value]]  # from `(iteration, *carried)` to `(condition, *carried, *slices)`


@importer("Loop")
def loop(
    g: Builder, limit: Value | None, condition: Value | None, *initial: Value, body: Subgraph
) -> list[Value]:
    if len(body.body.inputs) < 2 or not body.body.outputs:
        raise ModelError("its body must take the iteration and the condition, and give a condition")
    is_counted = limit is not None and condition is None  # ONNX has such a loop ignore its body's condition

    def as_declared(x: Value, position: int) -> Value:
        declared = body.body.declared[body.body.inputs[position]]
        return g.reshape(x, (1,) * len((declared and declared.shape) or ()))

    def step(iteration: Value, *carried: Value) -> list[Value]:
        more, *results = body(as_declared(iteration, 0), as_declared(g.constant(True), 1), *carried)
        return [g.constant(True) if is_counted else truth(g, more), *results]

    trips = g.constant(DType.INT64.extremes[1]) if limit is None else g.cast(scalar(g, limit), DType.INT64)
    return repeat(g, trips, step, initial, condition and truth(g, condition), body.memory)


def repeat(
    g: Builder,
    limit: Value,
    step: Step,
    initial: Sequence[Value],
    condition: Value | None = None,
    varying: set[Any] | None = None,
) -> list[Value]:
    """Build a loop. `varying` gathers each (carried value, axis) whose size changes between iterations."""
    condition, varying = condition or g.constant(True), set() if varying is None else varying
    scope, outputs = _settle_body(g, step, [value.type for value in initial], varying)
    local, fresh = local_symbols(scope), FreshSizes()
    carried = [merge(x.type, x.type, local, fresh.for_pair) for x in scope.inputs[1:]]
    length = _trip_count(g, limit, condition, outputs[0])
    stacked = []
    for position, part in enumerate(outputs[1 + len(initial) :]):
        # With no iterations these sizes are 0, so they cannot share the symbols of carried ones.
        sizes = [d if local.isdisjoint(dims.symbols_of(d)) else fresh[position, d] for d in part.shape]
        stacked.append(TensorType(part.dtype, (fresh["trips"] if length is None else length, *sizes)))
    gives_optional = [isinstance(value.type, OptionalType) for value in outputs[1:]]
    captures = scope.captures(outputs)
    op = Loop((*carried, *stacked), fresh.symbols, scope.close(outputs, captures), len(initial))
    results = g.emit_all(op, limit, condition, *initial, *captures)
    return [x if stays else get_element(g, x) for x, stays in zip(results, gives_optional, strict=True)]


def _settle_body(g: Builder, step: Step, types: list[Type], varying: set[Any]) -> tuple[Scope, list[Value]]:
    """Import the body with ever more general carried types, until what it gives fits what it takes."""
    sizes = FreshSizes()

    def widen(position: int, have: Type, got: Type, local: set[Symbol]) -> Type:
        try:
            return merge(have, got, local, lambda axis, a, b: sizes[position, axis])
        except ModelError as error:
            raise ModelError(f"carried value {position} changes between iterations: {error}") from None

    for position, type in enumerate(types):
        if isinstance(type, TensorType):
            shape = (sizes[position, i] if (position, i) in varying else d for i, d in enumerate(type.shape))
            types[position] = TensorType(type.dtype, tuple(shape))
    while True:
        with g.subgraph() as scope:
            outputs = list(step(g.input(COUNT, binds=sizes.symbols), *map(g.input, types)))
        if len(outputs) <= len(types):
            raise ModelError(f"its body gives back {len(outputs) - 1} of the {len(types)} carried values")
        local = local_symbols(scope)
        wider = [widen(i, type, outputs[1 + i].type, local) for i, type in enumerate(types)]
        varying.update(sizes)
        if wider == types:
            return scope, outputs
        types = wider


def _trip_count(g: Builder, limit: Value, *conditions: Value) -> Dim | None:
    if not all(condition.data is not None and condition.data for condition in conditions):
        return None
    count = dims.maximum(one_size(g, limit), 0)
    return None if dims.bounds(count)[0] > dims.MAX_SIZE else settled(g, count)
