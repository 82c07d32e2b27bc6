"""The operators that Keras's GELU becomes, which tf2onnx lacks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tf2onnx import handler, utils


class _Writer:
    """Adds nodes with the element type of one node's input, and then rewrites that node."""

    def __init__(self, graph: Any, node: Any) -> None:
        self._graph, self._node, self.x = graph, node, node.input[0]

    def add(self, operator: str, *operands: str | float) -> str:
        return self._graph.make_node(operator, list(map(self._name, operands))).output[0]

    def finish(self, operator: str, *operands: str | float) -> None:
        self._node.type = operator
        self._node.attr.clear()
        self._graph.replace_inputs(self._node, list(map(self._name, operands)))

    def _name(self, operand: str | float) -> str:
        if isinstance(operand, str):
            return operand
        value = np.array(operand, utils.map_onnx_to_numpy_type(self._graph.get_dtype(self.x)))
        return self._graph.make_const(utils.make_name("constant"), value).output[0]


class _Erfc:
    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        g = _Writer(graph, node)
        g.finish("Sub", 1, g.add("Erf", g.x))


class _LiteGelu:
    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        g = _Writer(graph, node)
        if node.get_attr_value("approximate"):
            cubic = g.add("Add", g.x, g.add("Mul", g.add("Pow", g.x, 3), 0.044715))
            curve = g.add("Tanh", g.add("Mul", cubic, math.sqrt(2 / math.pi)))
        else:
            curve = g.add("Erf", g.add("Div", g.x, math.sqrt(2)))
        g.finish("Mul", g.add("Mul", g.x, 0.5), g.add("Add", curve, 1))


def register() -> None:
    handler.tf_op("Erfc")(_Erfc)
    handler.tf_op("TFL_GELU")(_LiteGelu)
