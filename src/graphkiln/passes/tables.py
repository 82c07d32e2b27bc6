"""A function from one byte to another, such as a quantised activation, becomes a table of its 256 values."""

from __future__ import annotations

import numpy as np

from graphkiln.ir import Array, DType, Node, Value
from graphkiln.ir.interpreter import run_node
from graphkiln.ops import Builder, Cast, Elementwise, Gather
from graphkiln.ops.quantisation import BYTES, Dequantize
from graphkiln.passes.engine import rewrite
from graphkiln.passes.matching import function_of
from graphkiln.passes.requantisation import rounding_of

_MAX_DEPTH = 24
_QUICK_FUNCTIONS = frozenset([None, "add", "sub", "mul", "div", "max", "min", "round"])
_MOST_QUICK_NODES = 9  # a plain change of scale is quicker to compute than to look up


@rewrite(Cast)
def tabulate(g: Builder, node: Node) -> Value | None:
    if node.output.dtype not in BYTES or rounding_of(node.output) is None:
        return None
    function = _ByteFunction()
    table = function.computed(node.output, _MAX_DEPTH)
    if table is None or function.source is None or function.source.shape != node.output.shape:
        return None
    steps = [function_of(value) for value in function.results if value.data is None]
    if len(steps) <= _MOST_QUICK_NODES and _QUICK_FUNCTIONS.issuperset(steps):
        return None
    return g.gather(g.constant(table.ravel()), 0, g.cast(function.source, DType.UINT8))


class _ByteFunction:
    """Runs the nodes behind a value on all 256 bytes, if they read nothing but one tensor of bytes."""

    def __init__(self) -> None:
        self.source: Value | None = None
        self.results: dict[Value, Array | None] = {}

    def result(self, value: Value, depth: int) -> Array | None:
        if value not in self.results:
            self.results[value] = self._find(value, depth) if depth else None
        return self.results[value]

    def computed(self, value: Value, depth: int) -> Array | None:
        operands = []
        for operand in value.producer.inputs:
            if (array := self.result(operand, depth - 1)) is None:
                return None
            operands.append(array)
        result: Array = run_node(value.producer, operands, {})[0]
        return result

    def _find(self, value: Value, depth: int) -> Array | None:
        op, operands = value.producer.op, value.producer.inputs
        if value.data is not None:
            return value.data.ravel() if value.data.size == 1 else None
        if isinstance(op, Gather) and _is_table(operands[0].data, operands[1]):
            index = self.result(operands[1], depth - 1)
            return None if index is None or operands[0].data is None else operands[0].data[index]
        is_reinterpreted = isinstance(op, Cast) and operands[0].dtype in BYTES
        if value.dtype in BYTES and not is_reinterpreted:
            self.source = self.source or value
            return np.arange(256, dtype=np.uint8).view(value.dtype.numpy) if value is self.source else None
        is_pointwise = isinstance(op, Elementwise | Cast) or (isinstance(op, Dequantize) and op.block == 1)
        return self.computed(value, depth) if is_pointwise else None


def _is_table(data: Array | None, index: Value) -> bool:
    return data is not None and data.shape == (256,) and index.dtype is DType.UINT8
