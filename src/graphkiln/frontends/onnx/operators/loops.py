"""Loop, Scan and SequenceMap, which all become the IR's one loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.lowering import Subgraph
from graphkiln.frontends.onnx.merging import FreshSizes, local_symbols, merge
from graphkiln.frontends.onnx.operators.branches import truth
from graphkiln.frontends.onnx.operators.operands import require_within
from graphkiln.frontends.onnx.operators.optionals import get_element
from graphkiln.frontends.onnx.operators.sequences import (
    known_items,
    make_sequence,
    sequence_at,
    sequence_insert,
    sequence_length,
)
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import one_size, scalar, settled
from graphkiln.ir import Dim, DType, OptionalType, SequenceType, Symbol, TensorType, Type, Value, dims
from graphkiln.ir.builder import Scope
from graphkiln.ops import Builder, Loop
from graphkiln.ops.control import COUNT
from graphkiln.ops.rules import normal_axis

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
    return repeat(g, trips, step, initial, body.memory, condition and truth(g, condition))


def repeat(
    g: Builder,
    limit: Value,
    step: Step,
    initial: Sequence[Value],
    varying: set[Any],
    condition: Value | None = None,
) -> list[Value]:
    """Build a loop. `varying` gathers each (carried value, axis) whose size changes between iterations."""
    condition = condition or g.constant(True)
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


@importer("Scan", since=9)
def scan(
    g: Builder,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> list[Value]:
    states, sequences = _scan_operands(inputs, num_scan_inputs)
    axes = _one_each(scan_input_axes, len(sequences), "scan_input_axes")
    sequences = [g.move_axis(x, axis, 0) for x, axis in zip(sequences, axes, strict=True)]
    results = _scan(g, body, states, _directed(g, sequences, scan_input_directions, "scan_input_directions"))
    stacked = _directed(g, results[len(states) :], scan_output_directions, "scan_output_directions")
    axes = _one_each(scan_output_axes, len(stacked), "scan_output_axes")
    return [
        *results[: len(states)],
        *(g.move_axis(x, 0, axis) for x, axis in zip(stacked, axes, strict=True)),
    ]


@importer("Scan")
def scan_8(
    g: Builder,
    lengths: Value | None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: list[int] | None = None,
) -> list[Value]:
    """The first version has a batch axis, and scans each row for its own length."""
    states, sequences = _scan_operands(inputs, num_scan_inputs)
    batch = _common_size(g, [*inputs, *([lengths] if lengths else [])], 0, "the batch sizes")
    steps = _common_size(g, sequences, 1, "the lengths of the scan inputs")
    if lengths is not None:
        require_within(g, lengths, 0, steps, "a sequence length")

    def scan_row(row: Value) -> list[Value]:
        length = steps if lengths is None else settled(g, one_size(g, g.gather(lengths, 0, row)))
        rows = _directed(g, [g.narrow(g.gather(x, 0, row), 0, 0, length) for x in sequences], directions)
        results = _scan(g, body, [g.gather(x, 0, row) for x in states], rows)
        for position, x in enumerate(results[len(states) :], len(states)):
            none = (0,) * x.rank
            results[position] = g.narrow(g.pad(x, none, (steps - length, *none[1:])), 0, 0, steps)
        return [g.constant(True), *results]

    return repeat(g, g.constant(batch, DType.INT64), scan_row, [], set())


def _scan(g: Builder, body: Subgraph, states: Sequence[Value], sequences: Sequence[Value]) -> list[Value]:
    def step(iteration: Value, *carried: Value) -> list[Value]:
        return [g.constant(True), *body(*carried, *(g.gather(x, 0, iteration) for x in sequences))]

    steps = _common_size(g, sequences, 0, "the lengths of the scan inputs")
    return repeat(g, g.constant(steps, DType.INT64), step, states, body.memory)


def _scan_operands(inputs: Sequence[Value], count: int) -> tuple[list[Value], list[Value]]:
    if not 1 <= count <= len(inputs):
        raise ModelError(f"num_scan_inputs is {count}, but must be from 1 to {len(inputs)}")
    return list(inputs[:-count]), list(inputs[-count:])


def _common_size(g: Builder, values: Sequence[Value], axis: int, what: str) -> Dim:
    size, *others = (x.shape[normal_axis(axis, x.rank)] for x in values)
    for other in others:
        size = g.same_size(size, other, what)
    return size


def _one_each(items: list[int] | None, count: int, attribute: str) -> list[int]:
    if items is not None and len(items) != count:
        raise ModelError(f"{attribute} has {len(items)} entries, not {count}")
    return items or [0] * count


def _directed(
    g: Builder, values: Sequence[Value], directions: list[int] | None, attribute: str = "directions"
) -> list[Value]:
    pairs = zip(values, _one_each(directions, len(values), attribute), strict=True)
    return [g.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1) if backward else x for x, backward in pairs]


@importer("SequenceMap")
def sequence_map(g: Builder, first: Value, *rest: Value, body: Subgraph) -> list[Value]:
    count = sequence_length(g, first)
    for other in rest:
        if isinstance(other.type, SequenceType):
            lengths = one_size(g, count), one_size(g, sequence_length(g, other))
            g.same_size(*lengths, "the lengths of the sequences")

    def apply(position: Value) -> list[Value]:
        operands = first, *rest
        return body(
            *(sequence_at(g, x, position) if isinstance(x.type, SequenceType) else x for x in operands)
        )

    if items := known_items(first):
        columns = zip(*(apply(g.constant(position)) for position in range(len(items))), strict=True)
        return [make_sequence(g, column[0].dtype, column) for column in columns]

    def step(position: Value, *gathered: Value) -> list[Value]:
        pairs = zip(gathered, apply(position), strict=True)
        return [g.constant(True), *(sequence_insert(g, sequence, item) for sequence, item in pairs)]

    if items is not None:
        return [make_sequence(g, _declared_dtype(body, name)) for name in body.body.outputs]
    with g.subgraph():
        dtypes = [item.dtype for item in apply(g.input(COUNT))]
    return repeat(g, count, step, [make_sequence(g, dtype) for dtype in dtypes], set())


def _declared_dtype(body: Subgraph, name: str) -> DType:
    declared = body.body.declared[name]
    if declared is None or not isinstance(declared.element, DType):
        raise ModelError(f"the sequence is empty, and its body declares no type for {name!r}")
    return declared.element
