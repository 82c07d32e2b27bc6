"""Gives a term for each value of a flattened graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln import ops
from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.language.types import Type, joined
from graphkiln.ir import Constant, DType, Graph, Node, Value
from graphkiln.ops.indexing import OUT_OF_RANGE
from graphkiln.ops.shape_rules import concrete
from graphkiln.ops.trees import TreeEnsemble
from graphkiln.vespa.exporter import algebra, formulas, trees, views
from graphkiln.vespa.exporter.expansions import Patches
from graphkiln.vespa.exporter.flatten import Refusal
from graphkiln.vespa.exporter.terms import Dimension, Placed, Term, cell_of, constant, fresh_axes, present

_AGGREGATORS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_COMMUTATIVE = {"add", "mul", "max", "min", "eq", "and", "or", "xor"}


@dataclass(frozen=True)
class BoundInput:
    """What an input reads: an expression, with its type."""

    text: str
    type: Type
    is_feature: bool = True


def axis_names(rank: int) -> list[str]:
    """They sort as ONNX orders the axes, which d10 and d2 would not."""
    return [f"d{axis:0{len(str(rank - 1))}}" for axis in range(rank)]


def require_numbers(dtype: DType) -> None:
    if dtype.kind in ("string", "complex"):
        what = "strings" if dtype is DType.STRING else "complex numbers"
        raise ModelError(f"Vespa's tensors cannot hold {what}")


def translate(graph: Graph, sources: Mapping[str, BoundInput]) -> list[Term]:
    """A term for each output, with the dimensions of `axis_names`."""
    placed = {value: _input(value, sources[value.name]) for value in graph.inputs if value.name in sources}
    scores = _start_of_scores(graph)
    for node in graph.nodes:
        if node.outputs[0].tensor.size == 0:
            continue
        try:
            for value in node.outputs:
                require_numbers(value.dtype)
            if any(value not in placed for value in node.inputs):
                raise ModelError("Vespa has no empty dense tensors")
            result = _term(node, *(placed[value] for value in node.inputs))
        except ModelError as error:
            raise Refusal(node, error) from None
        if node.output in scores:
            axes = tuple(Dimension(1) for _ in result.axes)
            result = Placed(algebra.repeated(result, axes, axes, cell_of(node.output.dtype)), axes)
        placed[node.output] = result
        label = node.output.name or node.where.split(" ", 1)[-1]
        result.term.label = result.term.label or label
        for value in node.inputs:
            placed[value].term.label = placed[value].term.label or f"{label} operand"
    return [_output(placed[value], value) for value in graph.outputs]


def _start_of_scores(graph: Graph) -> set[Value]:
    """Where an output of one cell gets its dimensions back, so that its last steps are not in doubles."""
    users, starts = graph.users(), set()
    for value in (output for output in graph.outputs if not users[output]):
        while value.rank and value.tensor.size == 1 and isinstance(value.producer.op, ops.Elementwise):
            operand, *others = (each for each in value.producer.inputs if each.data is None)
            if others or len(users[operand]) > 1 or operand in graph.outputs:
                break
            value = operand
        starts.add(value)
    return starts.difference(graph.outputs)


def _input(value: Value, source: BoundInput) -> Placed:
    cell, sizes = cell_of(value.dtype), [size for _, size in source.type.dimensions if size > 1]
    pinned = tuple(Dimension(size, name) for name, size in source.type.dimensions if size > 1)
    if trivial := [name for name, size in source.type.dimensions if size == 1]:
        term = Term([f"reduce({source.text}, sum, {', '.join(trivial)})"], pinned, joined(source.type).cell)
    else:
        term = Term([source.text], pinned, source.type.cell, is_reference=source.is_feature)
    # One rename between these two terms serves all the readers.
    axes = fresh_axes(Placed(term, pinned))
    shared = Placed(Term([Placed(term, pinned).use(axes)], present(axes), term.cell, label=value.name), axes)
    return views.reshape(algebra.with_cell(shared, cell), sizes, concrete(value.shape), cell)


def _output(x: Placed, value: Value) -> Term:
    axes = tuple(map(Dimension, concrete(value.shape), axis_names(value.rank)))
    added = [new for old, new in zip(x.axes, axes, strict=True) if old is None]
    return algebra.repeated(x, axes, added, cell_of(value.dtype))


def _term(node: Node, *operands: Placed) -> Placed:
    op, dtype = node.op, node.outputs[0].dtype
    shape, cell = concrete(node.outputs[0].shape), cell_of(dtype)
    if isinstance(op, Constant):
        return constant(op.array, cell)
    x, source = operands[0], concrete(node.inputs[0].shape)
    match op:
        case ops.Elementwise(function="select"):
            return algebra.select(x, operands[1], operands[2], cell)
        case ops.Elementwise():
            return _elementwise(op.function, operands, node.inputs[0].dtype, dtype)
        case ops.Cast():
            return _cast(x, node.inputs[0].dtype, dtype)
        case ops.Reduce():
            return _wrapped(algebra.reduce(_AGGREGATORS[op.combine], x, source, op.axes, cell), dtype)
        case ops.MatMul():
            return _wrapped(algebra.matmul(x, operands[1], source[-1], cell), dtype)
        case ops.Concat():
            lengths = concrete([part.shape[op.axis] for part in node.inputs])
            return algebra.concat(operands, lengths, op.axis, cell)
        case ops.Transpose():
            return Placed(x.term, tuple(x.axes[axis] for axis in op.order))
        case ops.Broadcast():
            return x
        case ops.Reshape():
            return views.reshape(x, source, shape, cell)
        case ops.Slice():
            own = views.new_indices(shape)
            along = zip(op.starts, op.steps, own, strict=True)
            return views.view(x, own, [start + step * index for start, step, index in along], cell)
        case Patches():
            own = views.new_indices(shape)
            return views.view(x, own, [*own[:2], *op.positions(*own[2:])], cell)
        case TreeEnsemble():
            return trees.ensemble(op, x, source[0], cell)
        case ops.Gather():
            return _gather(node, x, operands[1:])
    raise ModelError("Vespa has no functions that compute it")


def _elementwise(function: str, operands: Sequence[Placed], dtype: DType, result: DType) -> Placed:
    if function in _COMMUTATIVE:  # tensors first and numbers last, where they need no lambda
        operands = sorted(operands, key=lambda x: (not x.term.dimensions, x.term.number is not None))
    number = operands[1].term.number if len(operands) > 1 else None
    if number is not None and number == _NEUTRAL.get(function):
        return operands[0]
    text = formulas.formula(function, dtype, number)
    x = algebra.cellwise(text, operands[:1] if text == "relu(a)" else operands, cell_of(result))
    return _wrapped(x, result) if function in formulas.MAY_OVERFLOW else x


def _cast(x: Placed, source: DType, dtype: DType) -> Placed:
    cell = cell_of(dtype)
    if dtype.is_float and dtype.bits < 16:
        raise ModelError(f"Vespa cannot round to {dtype}")
    if dtype is DType.BOOL:
        return algebra.cellwise(formulas.IS_TRUE, [x], cell)
    if source.is_float and dtype.is_integer:
        x = algebra.cellwise(formulas.TRUNCATE, [x], cell_of(source))
    fits = dtype.extremes[0] <= source.extremes[0] and source.extremes[1] <= dtype.extremes[1]
    return algebra.with_cell(x if fits else _wrapped(x, dtype), cell)


def _wrapped(x: Placed, dtype: DType) -> Placed:
    text = formulas.wrapping(dtype)
    return algebra.cellwise(text, [x], "float") if text else x


def _gather(node: Node, x: Placed, operands: Sequence[Placed]) -> Placed:
    axis, own = node.op.axis, views.new_indices(concrete(node.output.shape))
    end = axis + node.inputs[1].rank
    indices, sizes = [], concrete(node.inputs[0].shape[axis:])
    for value, index, size in zip(node.inputs[1:], operands, sizes, strict=False):
        if value.data is None:
            index = algebra.cellwise(f"if(a < 0, a + {size}, a)", [index], "float")
        elif (outside := value.data[(value.data < -size) | (value.data >= size)]).size:
            raise ModelError(OUT_OF_RANGE.format(outside[0], size))
        elif value.data.min() < 0:
            index = constant(value.data.astype(np.int64) % size, "float")
        indices.append(views.index_from(index, own[axis:end]))
    return views.view(x, own, [*own[:axis], *indices, *own[end:]], cell_of(node.output.dtype))
