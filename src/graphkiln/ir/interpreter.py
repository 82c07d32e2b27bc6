"""Runs a graph by the NumPy meaning of its operators."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.dims import MAX_SIZE, Symbol, known_le, maximum, product, substitute
from graphkiln.ir.graph import Graph, Node, Value
from graphkiln.ir.op import Bindings, as_tuple
from graphkiln.ir.types import OptionalType, TensorType


def run_graph(graph: Graph, inputs: Sequence[Any], outer: Bindings | None = None) -> list[Any]:
    sizes = dict(outer or {})
    bind_sizes(graph.binds, graph.inputs, inputs, sizes)
    values = dict(zip(graph.inputs, inputs, strict=True))
    last_reader: dict[Value, Node | None] = {value: node for node in graph.nodes for value in node.inputs}
    last_reader.update(dict.fromkeys(graph.outputs))
    for node in graph.nodes:
        results = run_node(node, [values[value] for value in node.inputs], sizes)
        values.update(zip(node.outputs, results, strict=True))
        for value in node.inputs:
            if last_reader[value] is node:
                values.pop(value, None)
    return [values[value] for value in graph.outputs]


def run_node(node: Node, inputs: Sequence[Any], sizes: Bindings) -> list[Any]:
    try:
        with np.errstate(all="ignore"):
            results = [
                np.asarray(result, value.dtype.numpy) if isinstance(value.type, TensorType) else result
                for value, result in zip(node.outputs, as_tuple(node.op.run(sizes, inputs)), strict=True)
            ]
    except InputError as error:
        if node.subgraphs or not node.where:
            raise
        raise type(error)(f"{node.where}{error}") from None
    except MemoryError as error:
        raise InputError(f"{node.where}out of memory: {error}") from None
    except ValueError:  # NumPy's word for a size that it cannot even count
        if not any(_is_too_large(value, sizes) for value in node.outputs):
            raise
        raise InputError(f"{node.where}its result would have more than {MAX_SIZE} elements") from None
    bind_sizes(node.op.defines, node.outputs, results, sizes)
    return results


def _is_too_large(value: Value, sizes: Bindings) -> bool:
    shape = value.shape if isinstance(value.type, TensorType) else ()
    return known_le(MAX_SIZE, product(maximum(substitute(dim, sizes), 1) for dim in shape))


def bind_sizes(
    symbols: Collection[Symbol], values: Sequence[Value], arrays: Sequence[Any], sizes: Bindings
) -> None:
    """Read `symbols` from the shapes of the arrays that `values` stand for."""
    if not symbols:
        return
    for value, array in zip(values, arrays, strict=True):
        tensor = value.type.element if isinstance(value.type, OptionalType) else value.type
        if isinstance(tensor, TensorType):
            for axis, dim in enumerate(tensor.shape):
                if isinstance(dim, Symbol) and dim in symbols:
                    sizes[dim] = 0 if array is None else array.shape[axis]
