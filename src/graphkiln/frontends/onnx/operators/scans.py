"""Scan and SequenceMap: loops over the slices of tensors, and over the items of sequences."""

from __future__ import annotations

from collections.abc import Sequence

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.lowering import Subgraph
from graphkiln.frontends.onnx.operators.loops import repeat
from graphkiln.frontends.onnx.operators.sequences import (
    known_items,
    make_sequence,
    sequence_at,
    sequence_insert,
    sequence_length,
)
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import one_size, settled
from graphkiln.ir import Dim, DType, SequenceType, Value
from graphkiln.ops import Builder
from graphkiln.ops.control import COUNT
from graphkiln.ops.lowerings.operands import flipped, pad_axis, require_within
from graphkiln.ops.shape_rules import normal_axis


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
            results[position] = g.narrow(pad_axis(g, x, 0, 0, steps - length), 0, 0, steps)
        return [g.constant(True), *results]

    return repeat(g, g.constant(batch, DType.INT64), scan_row, [])


def _scan(g: Builder, body: Subgraph, states: Sequence[Value], sequences: Sequence[Value]) -> list[Value]:
    def step(iteration: Value, *carried: Value) -> list[Value]:
        return [g.constant(True), *body(*carried, *(g.gather(x, 0, iteration) for x in sequences))]

    steps = _common_size(g, sequences, 0, "the lengths of the scan inputs")
    return repeat(g, g.constant(steps, DType.INT64), step, states, body=body)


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
    return [flipped(g, x, 0) if backward else x for x, backward in pairs]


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
    return repeat(g, count, step, [make_sequence(g, dtype) for dtype in dtypes])


def _declared_dtype(body: Subgraph, name: str) -> DType:
    declared = body.body.declared[name]
    if declared is None or not isinstance(declared.element, DType):
        raise ModelError(f"the sequence is empty, and its body declares no type for {name!r}")
    return declared.element
