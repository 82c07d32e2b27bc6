"""Finds the outputs that extend an input, as a decoder's cache does, and lays both out to share memory.

One code serves two kinds of run. Usually the input and the output are separate and dense. With `IN_PLACE`,
the output is in the input's memory and only its new rows are written. Both then have `ROOM` rows between one
position of their outer axes and the next, or are dense if `ROOM` is 0.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from graphkiln.ir import Graph, Shape, Symbol, Value, dims
from graphkiln.ops import Concat, If, Slice
from graphkiln.ops.cache import AppendRows
from graphkiln.ops.shape_rules import with_item
from graphkiln.schedule.expressions import Buffer, Load
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.strides import dense_strides

IN_PLACE, ROOM = Symbol("in place", 0, 1), Symbol("room")


class Growth(NamedTuple):
    source: Buffer
    result: Buffer
    axis: int
    is_sole_reader: bool  # nothing else reads the source, so rows that no longer count may be overwritten

    def view(self, buffer: Buffer, shape: Shape) -> Formula:
        roomy = with_item(shape, self.axis, dims.maximum(ROOM, shape[self.axis]))
        return Formula(shape, Load(buffer, 0, dense_strides(roomy)))


def find_growths(graph: Graph, inputs: list[Buffer], outputs: list[Buffer]) -> dict[Value, Growth]:
    """By the graph's outputs, and by the values that give them inside an If."""
    growths: dict[Value, Growth] = {}
    free, reads = dict(zip(graph.inputs, inputs, strict=True)), cache(_reads)
    for value, result in zip(graph.outputs, outputs, strict=True):
        found = [*_extensions(value, graph, reads)] if graph.outputs.count(value) == 1 else []
        if len({(x.past, x.axis) for x in found}) != 1:
            continue
        _, past, axis, _ = found[0]
        may_have_room = isinstance(rows := past.shape[axis], int) and rows > 0 and _appends(found[0].value)
        if past in free and (isinstance(rows, Symbol) or may_have_room):
            growth = Growth(free.pop(past), result, axis, all(x.is_sole_reader for x in found))
            growths |= dict.fromkeys([value, *(x.value for x in found)], growth)
    return growths


def _appends(value: Value) -> bool:
    return isinstance(value.producer.op, AppendRows)


class _Extension(NamedTuple):
    value: Value
    past: Value
    axis: int
    is_sole_reader: bool


def _extensions(
    value: Value, graph: Graph, reads_in: Callable[[Graph], Counter[Value]]
) -> Iterator[_Extension]:
    node, reads = value.producer, reads_in(graph)
    if not isinstance(node.op, If):
        yield from _direct_extensions(value, reads)
        return
    for branch in node.op.then, node.op.otherwise:
        inner = branch.outputs[node.outputs.index(value)]
        for found in _direct_extensions(inner, reads_in(branch)):
            if found.past in branch.inputs and branch.outputs.count(inner) == 1:
                past, is_sole = _behind_slices(node.inputs[1 + branch.inputs.index(found.past)], reads)
                yield found._replace(past=past, is_sole_reader=is_sole and found.is_sole_reader)


def _direct_extensions(value: Value, reads: Counter[Value]) -> Iterator[_Extension]:
    node = value.producer
    if isinstance(node.op, Concat | AppendRows) and 0 not in value.shape:
        past, is_sole = _behind_slices(node.inputs[0], reads)
        yield _Extension(value, past, node.op.axis, is_sole)


def _behind_slices(value: Value, reads: Counter[Value]) -> tuple[Value, bool]:
    """A slice from the origin usually only renames sizes. A run in place checks that it cuts nothing."""
    is_sole = reads[value] == 1
    while isinstance(op := value.producer.op, Slice) and set(op.starts) == {0} and set(op.steps) == {1}:
        value = value.producer.inputs[0]
        is_sole &= reads[value] == 1
    return value, is_sole


def _reads(graph: Graph) -> Counter[Value]:
    return Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs])
