"""Softmax and normalisation: where rows are contiguous, one kernel that stays on a row in cache.

softmax:        for each row:  peak = max(x);  y = exp(x - peak);  y /= sum(y)
its logarithm:  for each row:  peak = max(x);  y = x - peak - log(sum(exp(x - peak)))
normalisation:  for each row:  mean = sum(x) / n;  y = (x - mean) / sqrt(sum((x - mean) ** 2) / n + epsilon)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphkiln.ir import Dim, Node, dims
from graphkiln.ops import Normalize, Softmax
from graphkiln.ops.normalisation import LogSoftmax
from graphkiln.ops.reductions import Combiner, identity_of
from graphkiln.schedule.expressions import Load
from graphkiln.schedule.formulas import Formula, apply, coalesced
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.schedule.strides import inverse, with_innermost
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.emit.transcendental import exp_of_negative, log1p
from graphkiln.targets.cpu.kernels.formula_vectors import Line, Output
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.maps.elementwise import cycles_per_vector
from graphkiln.targets.cpu.kernels.rows.reduction import reduce_line, reduced
from graphkiln.targets.cpu.kernels.strided import MAX_SHUFFLED_STRIDE
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer, is_multiple


def _as_rows(formulas: Sequence[Formula]) -> list[Formula]:
    last = formulas[0].rank - 1
    return coalesced(formulas, [range(last), [last]])[0]


@dataclass
class RowSoftmax(CpuRoutine):
    """Works in place in its result, or in registers if a row is one vector."""

    is_logarithm: bool = False

    def write(self, k: Writer, kernel: Kernel) -> Work:
        result, x = _as_rows([*kernel.results, *kernel.operands])
        *outer, length = x.shape
        width = k.machine.lanes(result.dtype)
        for position in k.units(outer):
            read = Line(k, [*position, 0], len(outer), x.expression).reader(x.expression)
            row = k.address(result, position)
            for is_short in k.either(k.holds(dims.less(length, width + 1))):
                if is_short:
                    self._write_vector(read, row, k.first_lanes(k.size(length), width))
                else:
                    self._write_row(k, read, row, length, keeps_scores=not x.is_contiguous_along(-1))
        cycles = dims.ceil_div(length, width) * (cycles_per_vector(x) + 20)
        return Work(dims.product(outer), 50 + cycles).unless_empty(length)

    def _write_vector(self, read: Callable[[Int, Lanes], Val], row: Pointer, lanes: Lanes) -> None:
        def folded(combine: Combiner, x: Val) -> Val:
            x = x if lanes.mask is None else lanes.mask.select(x, identity_of(combine, x.dtype))
            return x.fold(ELEMENTWISE[combine])

        shifted = (scores := read(0, lanes)) - folded("max", scores)
        if self.is_logarithm:
            row.store(shifted - _log_of_total(lambda term: folded("add", term(shifted))), lanes)
        else:
            row.store((powers := exp_of_negative(shifted)) * (1 / folded("add", powers)), lanes)

    def _write_row(
        self, k: Writer, read: Callable[[Int, Lanes], Val], row: Pointer, length: Dim, *, keeps_scores: bool
    ) -> None:
        """Scores that are not simply in memory are kept, so as not to compute them twice."""

        def keep(index: Int, lanes: Lanes, value: Val) -> Val:
            (row + index).store(value, lanes)
            return value

        def total(combine: Combiner, term: Callable[[Int, Lanes], Val]) -> Val:
            return reduce_line(k, combine, row.dtype, 0, k.size(length), length, term)

        def shifted(index: Int, lanes: Lanes) -> Val:
            return ((row + index).load(lanes) if keeps_scores else read(index, lanes)) - peak

        peak = total("max", (lambda at, lanes: keep(at, lanes, read(at, lanes))) if keeps_scores else read)
        width = k.machine.lanes(row.dtype)
        vectors = k.sweep(0, k.size(length), width, whole=is_multiple(length, width))
        if self.is_logarithm:
            logarithm = _log_of_total(lambda term: total("add", lambda *at: term(shifted(*at))))
            for index, lanes in vectors:
                keep(index, lanes, shifted(index, lanes) - logarithm)
            return
        scale = 1 / total("add", lambda at, lanes: keep(at, lanes, exp_of_negative(shifted(at, lanes))))
        for index, lanes in vectors:
            keep(index, lanes, (row + index).load(lanes) * scale)


def _log_of_total(sum_of: Callable[[Callable[[Val], Val]], Val]) -> Val:
    """`sum_of` adds up a function of the shifted scores. The peak's 1 is kept from swamping the rest."""
    ties = sum_of(lambda x: x.eq(0).to(x.dtype)) - 1
    return log1p(sum_of(lambda x: x.eq(0).select(0, exp_of_negative(x))) + ties)


@lowers(LogSoftmax)
@lowers(Softmax)
def _lower_softmax(s: Scheduler, node: Node) -> Formula | list[Formula]:
    x, axis = s[node.inputs[0]], node.op.axis
    order = x.order()
    is_innermost = all(x.shape[inner] == 1 for inner in order[order.index(axis) + 1 :])
    if not is_innermost or dims.known_le(x.shape[axis], MAX_SHUFFLED_STRIDE):
        return s.expand(node)  # vectors then run across the rows
    order = with_innermost(order, axis)
    result = s.result_for(node.output, order)
    s.launch(RowSoftmax(isinstance(node.op, LogSoftmax)), [x.transposed(order)], result.transposed(order))
    return result.cast(x.dtype)


@dataclass
class RowNormalize(CpuRoutine):
    op: Normalize
    fuses_along = -1

    def write(self, k: Writer, kernel: Kernel) -> Work:
        result, epilogue, x = _as_rows([*with_epilogue(kernel), *kernel.operands])
        *outer, length = x.shape
        for position in k.units(outer):
            self._write_row(k, x, Output(k, result, epilogue, [*position, 0], len(outer)), position)
        cycles = dims.ceil_div(length, k.machine.lanes()) * (cycles_per_vector(epilogue) + 6)
        return Work(dims.product(outer), 60 + cycles).unless_empty(length)

    def _write_row(self, k: Writer, x: Formula, output: Output, position: list[Int]) -> None:
        length, wide = x.shape[-1], x.dtype.wide
        width, size = k.machine.lanes(wide), k.size(length)
        read = Line(k, [*position, 0], len(position), x.expression).reader(x.expression)
        share = 1 / k.number(size).to(wide)
        mean = reduce_line(k, "add", wide, 0, size, length, read) * share if self.op.centred else None

        def deviation(index: Int, lanes: Lanes) -> Val:
            return read(index, lanes) if mean is None else read(index, lanes) - mean

        def square(index: Int, lanes: Lanes) -> Val:
            value = deviation(index, lanes)
            return value * value

        variance = reduce_line(k, "add", wide, 0, size, length, square).fma(share, self.op.epsilon)
        scale = 1 / variance.intrinsic("sqrt")
        for index, lanes in k.sweep(0, size, width, whole=is_multiple(length, width)):
            output.put(index, lanes, deviation(index, lanes) * scale)


@lowers(Normalize)
def _lower_normalize(s: Scheduler, node: Node) -> Formula:
    x, axes = s.store(node.inputs[0]), node.op.axes
    order = sorted(x.order(), key=lambda axis: axis in axes)
    moved = x.transposed(order)
    kept = x.rank - len(axes)
    rows = moved.reshaped([*moved.shape[:kept], dims.product(moved.shape[kept:])])
    if rows is None or not rows.is_contiguous_along(-1):
        return _normalized_in_passes(s, x, node.op)
    result = s.allocate(x.dtype.wide, rows.shape)
    s.launch(RowNormalize(node.op), [rows], result)
    return result.viewed(moved.shape).transposed(inverse(order)).cast(x.dtype)


def _normalized_in_passes(s: Scheduler, x: Formula, op: Normalize) -> Formula:
    """For channels-last tensors. Statistics are stored for each channel, even where groups share them."""
    order, wide = x.order(), x.dtype.wide
    innermost_kept = max(
        (at for at, axis in enumerate(order) if axis not in op.axes and x.shape[axis] != 1), default=x.rank
    )
    spread = tuple(
        1 if axis in op.axes and order.index(axis) < innermost_kept else size
        for axis, size in enumerate(x.shape)
    )
    count = Formula((1,) * x.rank, Load(None, dims.product(x.shape[axis] for axis in op.axes), (0,) * x.rank))

    def mean(terms: Formula) -> Formula:
        outer = [axis for axis in op.axes if spread[axis] == 1]
        return apply("div", reduced(s, "add", reduced(s, "add", terms, outer), op.axes), count.cast(wide))

    def number(value: float) -> Formula:
        return Formula.filled(count.shape, value, wide)

    deviation = x.cast(wide)
    if op.centred:
        deviation = apply("sub", deviation, s.copy(mean(deviation).broadcast(spread), order))
    variance = apply("add", mean(apply("mul", deviation, deviation)), number(op.epsilon))
    scale = s.copy(apply("div", number(1), apply("sqrt", variance)).broadcast(spread), order)
    return apply("mul", deviation, scale, origin=s.origin).cast(x.dtype)
