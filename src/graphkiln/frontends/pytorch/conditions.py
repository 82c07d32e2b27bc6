"""Makes a model check what its trace assumed about sizes. torch's exporter leaves those checks out.

A trace of `if len(x) > 4` holds one branch, and would silently be wrong for the other. So each condition is
written as an integer, its *excess*, which is 0 only if it holds, and an empty tensor is reshaped to that
size. The importer folds all this to one comparison of sizes, and the error of a run names the node.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.export.exported_program import _convert_guards_to_code

from graphkiln.errors import ModelError
from graphkiln.frontends.pytorch.tracing import Traced, input_nodes, is_open

_ARGUMENT = re.compile(r"L((?:\[[^]]*\]|\.(?!size\(|stride\(|storage_offset\()\w+)+)")
_ABOUT_LAYOUT = re.compile(r"\.(stride|storage_offset)\(")
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Mod: "Mod"}
_EXTREMES = {"min": "Min", "max": "Max", "sym_min": "Min", "sym_max": "Max"}
_USUAL_LEAST_SIZE = 2  # torch gives an axis this bound unasked, and does not enforce it


def add_checks(graph: onnx.GraphProto, traced: Traced, lowered: torch.export.ExportedProgram) -> None:
    """`lowered` is the program once the exporter has taken its operators apart, which may assume more."""
    names = list(traced.inputs)
    writer, zeros = _Writer(names), []
    guards = [*traced.program._guards_code, *_convert_guards_to_code(lowered.graph_module)]
    for condition in dict.fromkeys([*_from_shapes(traced), *_from_guards(traced, guards)]):
        shown = re.sub(r"inputs\[(\d+)\]", lambda found: names[int(found[1])], condition)
        try:
            zeros.append(writer.check(ast.parse(condition, mode="eval").body, f"traced only for {shown}"))
        except (SyntaxError, NotImplementedError):
            raise ModelError(f"the trace holds only if {shown}, which cannot be checked; pin them") from None
    if zeros and graph.output:
        checks = list(writer.nodes)
        *nodes, last = graph.node  # it copies an output
        last.input[0] = writer.dependent(last.input[0], zeros)
        nodes = [*checks, *nodes, *writer.nodes[len(checks) :], last]
        del graph.node[:]
        graph.node.extend(nodes)


def _from_shapes(traced: Traced) -> Iterator[str]:
    """The range of each symbol, and how the axes that share it are related."""
    sizes: dict[str, Any] = {}
    for position, node in enumerate(input_nodes(traced.program)):
        if isinstance(value := node.meta["val"], torch.Tensor):
            sizes |= {f"inputs[{position}].size()[{axis}]": size for axis, size in enumerate(value.shape)}
        else:
            sizes[f"inputs[{position}]"] = value
            if not is_open(value):
                yield f"inputs[{position}] == {value}"
    formulas = {place: size.node.expr for place, size in sizes.items() if is_open(size)}
    places = {str(formula): place for place, formula in reversed(formulas.items()) if formula.is_symbol}
    for place, formula in formulas.items():
        if places.get(str(formula)) != place and all(str(x) in places for x in formula.free_symbols):
            yield f"{place} == " + re.sub(r"\w+", lambda word: places.get(word[0], word[0]), str(formula))
        elif bounds := traced.program.range_constraints.get(formula):
            if bounds.lower > _USUAL_LEAST_SIZE:
                yield f"{place} >= {bounds.lower}"
            if bounds.upper.is_Integer:
                yield f"{place} <= {bounds.upper}"


def _from_guards(traced: Traced, guards: list[str]) -> Iterator[str]:
    """torch writes `L['past'][0]` for the input whose node it calls `past_0`."""
    positions = {node.name: position for position, node in enumerate(input_nodes(traced.program))}

    def input_of(argument: re.Match[str]) -> str:
        path = re.findall(r"\w+", argument[1].lower())
        spellings = "_".join(path), "_".join(path[1:]), "_".join([*path, "1"])  # or in **kwargs, or reserved
        return next((f"inputs[{positions[x]}]" for x in spellings if x in positions), argument[0])

    for guard in guards:
        if not _ABOUT_LAYOUT.search(guard):
            yield _ARGUMENT.sub(input_of, guard)


class _Writer:
    """Every value is a vector of one int64."""

    def __init__(self, inputs: list[str]) -> None:
        self._inputs = inputs
        self.nodes: list[onnx.NodeProto] = []

    def check(self, condition: ast.expr, name: str) -> str:
        """Gives 0, or stops the run."""
        empty = self._node("Reshape", self._constant(), self._excess(condition), allowzero=1)
        self.nodes[-1].name = name
        return self._node("Shape", self._node("Reshape", empty, self._constant(0), allowzero=1))

    def dependent(self, value: str, zeros: list[str]) -> str:
        """The same tensor, but it needs `zeros`: a node that no output needs would be dropped."""
        shape = functools.reduce(functools.partial(self._node, "Add"), zeros, self._node("Shape", value))
        return self._node("Reshape", value, shape, allowzero=1)

    def _excess(self, condition: ast.expr) -> str:
        match condition:
            case ast.Constant(bool(holds)):
                return self._constant(int(not holds))
            case ast.BoolOp(op, values):
                return self._node("Max" if isinstance(op, ast.And) else "Min", *map(self._excess, values))
            case ast.UnaryOp(ast.Not(), operand):
                return self._over(self._constant(1), self._excess(operand))
            case ast.Compare(left, [relation], [right]):
                return self._comparison(self._number(left), relation, self._number(right))
        raise NotImplementedError

    def _comparison(self, a: str, relation: ast.cmpop, b: str) -> str:
        if isinstance(relation, ast.Gt | ast.GtE):
            a, b = b, a
        if isinstance(relation, ast.Lt | ast.Gt):
            return self._over(self._node("Add", a, self._constant(1)), b)
        if isinstance(relation, ast.LtE | ast.GtE):
            return self._over(a, b)
        distance = self._node("Max", self._over(a, b), self._over(b, a))
        return distance if isinstance(relation, ast.Eq) else self._over(self._constant(1), distance)

    def _over(self, a: str, b: str) -> str:
        return self._node("Max", self._node("Sub", a, b), self._constant(0))

    def _number(self, formula: ast.expr) -> str:
        match formula:
            case ast.Constant(int(value)):
                return self._constant(min(value, np.iinfo(np.int64).max))
            case ast.Subscript(ast.Name("inputs"), ast.Constant(int(position))):
                return self._node("Reshape", self._inputs[position], self._constant(1))
            case ast.Subscript(
                ast.Call(
                    ast.Attribute(ast.Subscript(ast.Name("inputs"), ast.Constant(int(position))), "size")
                ),
                ast.Constant(int(axis)),
            ):
                return self._node("Shape", self._inputs[position], start=axis, end=axis + 1)
            case ast.UnaryOp(ast.USub(), operand):
                return self._node("Sub", self._constant(0), self._number(operand))
            case ast.BinOp(left, ast.FloorDiv(), right):
                a, b = self._number(left), self._number(right)
                return self._node("Div", self._node("Sub", a, self._node("Mod", a, b)), b)  # Div truncates
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if power > 0:
                return functools.reduce(functools.partial(self._node, "Mul"), [self._number(left)] * power)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return self._node(_ARITHMETIC[type(op)], self._number(left), self._number(right))
            case ast.Call(ast.Name(function) | ast.Attribute(_, function), operands) if function in _EXTREMES:
                return self._node(_EXTREMES[function], *map(self._number, operands))
        raise NotImplementedError

    def _constant(self, *values: int) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def _node(self, operator: str, *inputs: str, **attributes: int | onnx.TensorProto) -> str:
        node = helper.make_node(operator, inputs, [f"condition:{len(self.nodes)}"])
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self.nodes.append(node)
        return node.output[0]
