"""The graph IR: dimensions, types, graphs, and the means to build, check, print and run them."""

from graphkiln.ir.checker import check
from graphkiln.ir.dims import Dim, Shape, Symbol
from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Graph, Node, Operand, Origin, Value
from graphkiln.ir.interpreter import run_graph
from graphkiln.ir.intrinsics import Constant, ReadSizes, Require, Sizes
from graphkiln.ir.module import Module
from graphkiln.ir.op import Array, Bindings, Op
from graphkiln.ir.printer import format_graph
from graphkiln.ir.types import MapType, OptionalType, SequenceType, TensorType, Type

__all__ = [
    "Array", "Bindings", "Constant", "DType", "Dim", "Graph", "MapType", "Module", "Node", "Op", "Operand",
    "OptionalType", "Origin", "ReadSizes", "Require", "SequenceType", "Shape", "Sizes", "Symbol",
    "TensorType", "Type", "Value", "check", "format_graph", "run_graph",
]  # fmt: skip
