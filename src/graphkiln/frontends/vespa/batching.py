"""Runs a graph that is built for one document on many."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from graphkiln import ops
from graphkiln.ir import Dim, Graph, Node, TensorType, Value
from graphkiln.ops import Builder
from graphkiln.ops.control import COUNT


def over_documents(g: Builder, graph: Graph, inputs: Sequence[Value], count: Dim) -> list[Value]:
    """Each input has the type of the graph's own, or that with a leading axis, which every result has."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    batched = {formal for formal, actual in values.items() if actual.rank > formal.rank}
    rules = {}
    for node in graph.nodes:
        if not batched.isdisjoint(node.inputs):
            rules[node] = _rule(g, node, [value in batched for value in node.inputs], count)
            batched.update(node.outputs)
    if None in rules.values() or any(node.op.defines or not node.op.pure for node in graph.nodes):
        return _one_by_one(g, graph, inputs, count)
    for node in graph.nodes:
        g.origin, operands = node.origin, [values[value] for value in node.inputs]
        rule = rules.get(node)
        values.update(zip(node.outputs, [rule(*operands)] if rule else g.copy(node, operands), strict=True))
    return [g.broadcast(values[output], (count, *output.shape)) for output in graph.outputs]


def _rule(g: Builder, node: Node, batched: Sequence[bool], count: Dim) -> Callable[..., Value] | None:
    """The node for operands that have a leading axis of documents where `batched` says so."""
    op = node.op
    only_first = not any(batched[1:])

    def lifted(operands: Sequence[Value]) -> list[Value]:
        return [x if has else x[None] for x, has in zip(operands, batched, strict=True)]

    def emit(**fields: object) -> Callable[..., Value]:
        return lambda *operands: g.emit(dataclasses.replace(op, **fields), *operands)

    def as_rows(x: Value, *shared: Value) -> Value:
        rows = g.emit(op, g.reshape(x, (count * x.shape[1], *x.shape[2:])), *shared)
        return g.reshape(rows, (count, *node.output.shape))

    match op:
        case ops.MatMul() if only_first and node.inputs[0].rank == 2:
            return as_rows
        case ops.Conv() | ops.Pool() if only_first:
            return as_rows
        case ops.Elementwise() | ops.Cast() | ops.MatMul():
            return lambda *operands: g.emit(op, *lifted(operands))
        case ops.Reshape() | ops.Broadcast():
            return emit(shape=(count, *op.shape))
        case ops.Transpose():
            return emit(order=(0, *(axis + 1 for axis in op.order)))
        case ops.Slice():
            return emit(starts=(0, *op.starts), steps=(1, *op.steps), shape=(count, *op.shape))
        case ops.Pad() if only_first:
            return emit(before=(0, *op.before), after=(0, *op.after))
        case ops.Reduce() | ops.Normalize():
            return emit(axes=tuple(axis + 1 for axis in op.axes))
        case ops.Softmax() | ops.Cumulative() | ops.Sort() | ops.Gather() if only_first:
            return emit(axis=op.axis + 1)
        case ops.Gather() if not batched[0]:
            return lambda *operands: g.move_axis(g.gather(operands[0], op.axis, *operands[1:]), op.axis, 0)
        case ops.Concat():
            return lambda *parts: g.concat(
                [g.broadcast(x, (count, *x.shape[1:])) for x in lifted(parts)], op.axis + 1
            )
    return None


def _one_by_one(g: Builder, graph: Graph, inputs: Sequence[Value], count: Dim) -> list[Value]:
    with g.subgraph() as scope:
        document = g.input(COUNT)
        pairs = zip(graph.inputs, inputs, strict=True)
        own = [g.gather(x, 0, document) if x.rank > formal.rank else x for formal, x in pairs]
        results = [g.constant(True), *g.inline(graph, own)]
    captures = scope.captures(results)
    types = tuple(TensorType(x.dtype, (count, *x.shape)) for x in graph.outputs)
    loop = ops.Loop(types, (), scope.close(results, captures), 0)
    return list(g.emit_all(loop, g.constant(count), g.constant(True), *captures))
