"""Brings products of float8 into a type that the GPU's matrix units take. Every step here is exact."""

from __future__ import annotations

import numpy as np

from graphkiln.ir import DType, Graph, Node, Value
from graphkiln.ir.float_formats import FLOAT8S
from graphkiln.ops import Builder, Conv, MatMul
from graphkiln.passes.engine import apply_rules, rewrite
from graphkiln.targets.gpu.machine import Machine

# ONNX models mostly have the first. gfx942 has only the second, which holds half of each of its values.
_USUAL, _HALVED = DType.FLOAT8_E4M3FN, DType.FLOAT8_E4M3FNUZ


def for_matrix_units(graph: Graph, machine: Machine) -> Graph:
    def needs_converting(node: Node) -> bool:
        if not isinstance(node.op, MatMul | Conv) or node.output.dtype is not DType.FLOAT32:
            return False
        left, right = (x.dtype for x in node.inputs)
        return left in FLOAT8S and right in FLOAT8S and not (left is right and left in machine.float8_types)

    @rewrite(MatMul, Conv)
    def convert_float8(g: Builder, node: Node) -> Value | None:
        if not needs_converting(node):
            return None
        a, b = node.inputs
        if a.dtype is b.dtype is _USUAL and _HALVED in machine.float8_types:
            return g.emit(node.op, _halved(g, a), _halved(g, b)) * 4
        return g.emit(node.op, g.cast(a, DType.FLOAT16), b)  # each tile of `b` follows, in registers

    return apply_rules(graph, [convert_float8]) if any(map(needs_converting, graph.walk())) else graph


def _halved(g: Builder, x: Value) -> Value:
    if x.data is not None:
        return g.constant((x.data.astype(np.float32) / 2).astype(_HALVED.numpy))
    return g.cast(g.cast(x, DType.FLOAT32) * 0.5, _HALVED)
