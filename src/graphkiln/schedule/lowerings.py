"""How the operators that need no kernel of their own become formulas."""

from __future__ import annotations

from graphkiln.ir import Constant, Dim, DType, Node, Op, ReadSizes, Require, Sizes, dims
from graphkiln.ops import (
    Bitcast,
    Broadcast,
    Cast,
    Concat,
    Elementwise,
    Gather,
    If,
    Iota,
    Loop,
    Pad,
    Reshape,
    Slice,
    Transpose,
)
from graphkiln.ops.shape_rules import common_shape
from graphkiln.schedule.appending import lower_growing_concat
from graphkiln.schedule.control import lower_if, lower_loop
from graphkiln.schedule.expressions import Apply, Literal, Load, loads
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Lowering, Scheduler, is_trivial
from graphkiln.schedule.steps import Assign, Check, Read
from graphkiln.schedule.strides import dense_strides, nominal


def _constant(s: Scheduler, node: Node) -> Formula:
    array = node.op.array
    if array.size == 1 or not any(array.strides):
        return Formula.filled(array.shape, array.flat[0], node.output.dtype)
    return Formula.constant(array)


def _sizes(s: Scheduler, node: Node) -> Formula:
    """Picks each element by its position, so that it needs no memory."""
    shape, values = node.op.shape, node.op.values
    position = Formula(shape, Load(None, 0, dense_strides(shape)))
    result, *others = (Formula(shape, Load(None, value, (0,) * len(shape))) for value in values)
    for index, other in enumerate(others, 1):
        is_here = apply("eq", position, Formula.filled(shape, index, DType.INT64))
        result = apply("select", is_here, other, result)
    return result.cast(node.output.dtype)


def _iota(s: Scheduler, node: Node) -> Formula:
    return Formula(node.output.shape, Load(None, 0, dense_strides(node.output.shape)))


def _read_sizes(s: Scheduler, node: Node) -> list[Formula]:
    source, symbols = s[node.inputs[0]].expression, node.op.symbols
    if len(symbols) == 1 and isinstance(source, Load) and not source.buffer and not source.lookups:
        s.steps.append(Assign({symbols[0]: dims.clamp(source.offset, *dims.bounds(symbols[0]))}))
    else:
        s.steps.append(Read(symbols, s.store(node.inputs[0])))
    return []


def _require(s: Scheduler, node: Node) -> list[Formula]:
    s.steps.append(Check(node.op, s.origin))
    return []


def _elementwise(s: Scheduler, node: Node) -> Formula:
    operands = [s[x] if x.shape == node.output.shape else s.repeatable(x) for x in node.inputs]
    return apply(node.op.function, *operands, origin=s.origin)


def _convert(s: Scheduler, node: Node) -> Formula:
    function = "cast" if isinstance(node.op, Cast) else "bitcast"
    x = s[node.inputs[0]] if function == "cast" else s.store(node.inputs[0])
    return Formula(x.shape, Apply(function, (x.expression,), node.op.dtype, s.origin))


def _gather(s: Scheduler, node: Node) -> Formula:
    x, *indices = node.inputs
    reads = loads(s[x].expression)
    is_table = all(load.buffer and load.buffer.contents is not None and not load.lookups for load in reads)
    source = s[x] if reads and (is_table or is_trivial(s[x])) else s.store(x)
    is_repeated = common_shape(*(index.shape for index in indices)) != node.output.shape or len(indices) > 1
    positions = [s.repeatable(index) if is_repeated else s[index] for index in indices]
    return source.gathered(node.op.axis, positions, s.origin)


def _concat(s: Scheduler, node: Node) -> Formula:
    if node.output in s.growths:
        return lower_growing_concat(s, node)
    axis = node.op.axis
    varying = [part for part in node.inputs if not isinstance(s[part].expression, Literal)] or node.inputs
    result = s.home(node.output, s[max(varying, key=lambda part: nominal(part.shape[axis]))].order())
    start: Dim = 0
    for part in node.inputs:
        s.write(s[part], result.narrowed(axis, start, part.shape[axis]))
        start = start + part.shape[axis]
    return result


def pad(s: Scheduler, x: Formula, before: tuple[Dim, ...], fill: Formula, result: Formula) -> Formula:
    s.write(fill.viewed((1,) * x.rank), result)
    s.write(x, result.sliced(before, (1,) * x.rank, x.shape))
    return result


def _pad(s: Scheduler, node: Node) -> Formula:
    x, fill = node.inputs
    return pad(s, s[x], node.op.before, s.repeatable(fill), s.home(node.output, s[x].order()))


PORTABLE_LOWERINGS: dict[type[Op], Lowering] = {
    Constant: _constant,
    Sizes: _sizes,
    Iota: _iota,
    ReadSizes: _read_sizes,
    Require: _require,
    Elementwise: _elementwise,
    Cast: _convert,
    Bitcast: _convert,
    Reshape: lambda s, node: s.reshape(s[node.inputs[0]], node.op.shape),
    Transpose: lambda s, node: s[node.inputs[0]].transposed(node.op.order),
    Broadcast: lambda s, node: s.repeatable(node.inputs[0]).broadcast(node.op.shape),
    Slice: lambda s, node: s[node.inputs[0]].sliced(node.op.starts, node.op.steps, node.op.shape),
    Gather: _gather,
    Concat: _concat,
    Pad: _pad,
    If: lower_if,
    Loop: lower_loop,
}
