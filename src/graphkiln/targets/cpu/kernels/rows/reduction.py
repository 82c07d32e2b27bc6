"""Sums, products and extremes, one axis at a time, and their running forms.

    along vectors:   for each result:            combine the vectors of its row, then the lanes of that total
    across vectors:  for each vector of results: for each step of the axis:  total = combine(total, x[step])

Vectors follow the innermost axis unless it is very short, which the kernel tests if the size is open.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce

from graphkiln.ir import Dim, DType, Node, dims
from graphkiln.ops import Cumulative, Reduce
from graphkiln.ops.reductions import Combiner, identity_of
from graphkiln.ops.shape_rules import with_item
from graphkiln.schedule.formulas import Formula, coalesced
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.schedule.strides import inverse, nominal
from graphkiln.targets.cpu.emit import SCALAR, Int, Lanes, Val
from graphkiln.targets.cpu.emit.conversions import register_type
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.kernels.formula_vectors import Line, Output
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.maps.elementwise import cycles_per_vector, either_work
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer, is_multiple

# A long axis is reduced in blocks of these sizes first: for threads, and so that rounding errors stay small.
_BLOCK_ALONG_VECTORS = 8192
_BLOCK_ACROSS_VECTORS = 256
_CHAINS = 4  # independent accumulators, to hide the latency of an addition
_MIN_VECTOR_AXIS = 4  # a shorter one leaves most lanes idle, and shuffles can skip along another
# An open axis that turns out no longer than this is left for another, even at the price of gathers.
_SHORT_ALONG, _SHORT_ACROSS = 6, 1


def reduce_line(
    k: Writer,
    combine: Combiner,
    dtype: DType,
    start: Int,
    stop: Int,
    length: Dim,
    term: Callable[[Int, Lanes], Val],
) -> Val:
    """Combine `term(index, lanes)` from `start` to `stop`. That span is `length`, or a whole block of it."""
    width, function, neutral = k.machine.lanes(dtype), ELEMENTWISE[combine], identity_of(combine, dtype)
    chains = _CHAINS if nominal(length) >= 2 * _CHAINS * width else 1
    totals = [k.variable(neutral, register_type(dtype), width) for _ in range(chains)]
    step = chains * width
    if chains > 1:
        bulk_end = stop if is_multiple(length, step) else stop - (stop - start) % step
        for index in k.range(start, bulk_end, step):
            for chain, total in enumerate(totals):
                total.value = function(total.value, term(index + chain * width, Lanes(width)))
        start = bulk_end
    if chains == 1 or not is_multiple(length, step):
        for index, lanes in k.sweep(start, stop, width, whole=is_multiple(length, width)):
            value = term(index, lanes)
            value = value if lanes.mask is None else lanes.mask.select(value, neutral)
            totals[0].value = function(totals[0].value, value)
    return reduce(function, (total.value for total in totals)).fold(function)


@dataclass
class Reduction(CpuRoutine):
    """Element `i` of the result's `axis` combines block `i` of the operand's. With no block, all of it."""

    combine: Combiner
    axis: int
    vector_axis: int
    block: int | None

    def __post_init__(self) -> None:
        self.fuses_along = self.vector_axis

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (x,), (result, epilogue) = kernel.operands, with_epilogue(kernel)
        size = x.shape[self.vector_axis]
        others = [axis for axis in range(x.rank) if axis != self.vector_axis and x.shape[axis] != 1]
        spare = max(reversed(others), key=lambda axis: nominal(x.shape[axis]), default=None)
        is_short: Dim = 0
        if spare is not None and not isinstance(size, int):
            is_short = dims.less(size, 1 + (_SHORT_ALONG if self.vector_axis == self.axis else _SHORT_ACROSS))
        works = {}
        for short in k.either(k.holds(is_short)):
            way = replace(self, vector_axis=spare) if short and spare is not None else self
            write = way._along_vectors if way.vector_axis == way.axis else way._across_vectors
            works[short] = write(k, x, result, epilogue)
        return either_work(is_short, works)

    def _along_vectors(self, k: Writer, x: Formula, result: Formula, epilogue: Formula) -> Work:
        for position in k.units(result.shape):
            read = Line(k, position, self.axis, x.expression).reader(x.expression)
            start, stop = self._limits(k, x, position)
            total = reduce_line(k, self.combine, x.dtype.wide, start, stop, x.shape[self.axis], read)
            Output(k, result, epilogue, position, self.axis).put(position[self.axis], SCALAR, total)
        vectors = dims.ceil_div(self._span(x), k.machine.lanes(x.dtype))
        return Work(dims.product(result.shape), 15 + vectors * cycles_per_vector(x))

    def _across_vectors(self, k: Writer, x: Formula, result: Formula, epilogue: Formula) -> Work:
        across, width, wide = x.shape[self.vector_axis], k.machine.lanes(x.dtype), x.dtype.wide
        vectors = next((n for n in (_CHAINS, 3, 2) if is_multiple(across, n * width)), 1)
        grid = with_item(result.shape, self.vector_axis, dims.ceil_div(across, vectors * width))
        neutral = identity_of(self.combine, wide)
        for position in k.units(grid):
            first = position[self.vector_axis] * (vectors * width)
            lanes = k.first_lanes(width if is_multiple(across, width) else k.size(across) - first, width)
            totals = [k.variable(neutral, register_type(wide), width) for _ in range(vectors)]
            for index in k.range(*self._limits(k, x, position)):
                line = Line(k, with_item(position, self.axis, index), self.vector_axis, x.expression)
                for vector, total in enumerate(totals):
                    term = line.value(x.expression, first + vector * width, lanes)
                    total.value = ELEMENTWISE[self.combine](total.value, term)
            output = Output(k, result, epilogue, position, self.vector_axis)
            for vector, total in enumerate(totals):
                output.put(first + vector * width, lanes, total.value)
        return Work(dims.product(grid), 10 + self._span(x) * vectors * cycles_per_vector(x))

    def _span(self, x: Formula) -> Dim:
        return x.shape[self.axis] if self.block is None else dims.minimum(x.shape[self.axis], self.block)

    def _limits(self, k: Writer, x: Formula, position: list[Int]) -> tuple[Int, Int]:
        length = k.size(x.shape[self.axis])
        if self.block is None:
            return 0, length
        start = position[self.axis] * self.block
        return start, k.minimum(start + self.block, length)


def reduced(s: Scheduler, combine: Combiner, x: Formula, axes: Iterable[int]) -> Formula:
    """The result keeps the operand's layout, and is of its wide type."""
    axes, order = {axis for axis in axes if x.shape[axis] != 1}, x.order()
    shape = [1 if axis in axes else x.shape[axis] for axis in order]
    groups: list[list[int]] = []
    for axis in (axis for axis in order if x.shape[axis] != 1):
        if not groups or (groups[-1][0] in axes) != (axis in axes):
            groups.append([])
        groups[-1].append(axis)
    if not axes:
        return x.cast(x.dtype.wide)
    (x,), ranks = coalesced([x], groups)
    owners = [group for group, rank in zip(groups, ranks, strict=True) for _ in range(rank)]
    pending = [axis for axis, group in enumerate(owners) if group[0] in axes]
    for axis in sorted(pending, key=lambda axis: -nominal(x.shape[axis])):
        x = _reduced_along(s, combine, x, axis)
    return x.viewed(shape).transposed(inverse(order))


def _reduced_along(s: Scheduler, combine: Combiner, x: Formula, axis: int) -> Formula:
    moving = [other for other in range(x.rank) if x.shape[other] != 1 or other == axis]
    vector_axis = moving[-1]
    if nominal(x.shape[vector_axis]) < _MIN_VECTOR_AXIS:
        vector_axis = max(moving, key=lambda other: nominal(x.shape[other]))
    block = _BLOCK_ALONG_VECTORS if vector_axis == axis else _BLOCK_ACROSS_VECTORS
    for size in (None,) if dims.known_le(x.shape[axis], block) else (block, None):
        count = 1 if size is None else dims.ceil_div(x.shape[axis], size)
        result = s.allocate(x.dtype.wide, with_item(x.shape, axis, count))
        s.launch(Reduction(combine, axis, vector_axis, size), [x], result)
        x = result
    return x


@lowers(Reduce)
def _lower_reduce(s: Scheduler, node: Node) -> Formula:
    return reduced(s, node.op.combine, s[node.inputs[0]], node.op.axes).cast(node.output.dtype)


@dataclass
class RunningTotal(CpuRoutine):
    """For each strip of columns, and each step of the axis, it stores `total = combine(total, x[step])`."""

    combine: Combiner
    axis: int

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (x,), (result, epilogue) = kernel.operands, with_epilogue(kernel)
        across = x.order()[-1]
        is_vectorised = across != self.axis and x.shape[across] != 1
        width = k.machine.lanes(x.dtype) if is_vectorised else 1
        if is_vectorised and _CHAINS * width <= nominal(x.shape[across]):
            width *= _CHAINS  # whole cache lines
        grid = with_item(with_item(x.shape, across, dims.ceil_div(x.shape[across], width)), self.axis, 1)
        for position in k.units(grid):
            first = position[across] * width
            lanes = k.first_lanes(k.size(x.shape[across]) - first, width) if is_vectorised else SCALAR
            total = k.variable(identity_of(self.combine, x.dtype), register_type(x.dtype), width)
            for index in k.range(k.size(x.shape[self.axis])):
                here, along = with_item(position, self.axis, index), index if across == self.axis else first
                term = Line(k, here, across, x.expression).value(x.expression, along, lanes)
                total.value = ELEMENTWISE[self.combine](total.value, term)
                Output(k, result, epilogue, here, across).put(along, lanes, total.value)
        length = x.shape[self.axis]
        return Work(dims.product(grid), length * cycles_per_vector(x)).unless_empty(length)


@lowers(Cumulative)
def _lower_cumulative(s: Scheduler, node: Node) -> Formula:
    x = s[node.inputs[0]]
    result = s.home(node.output, x.order())
    s.launch(RunningTotal(node.op.combine, node.op.axis), [x], result)
    return result
