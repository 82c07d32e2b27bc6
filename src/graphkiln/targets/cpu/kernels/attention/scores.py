"""What both of attention's methods share: its operands, its adjusted scores, and which keys count."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from graphkiln.ir import DType
from graphkiln.ops.packing import COUNT, START
from graphkiln.schedule.expressions import Literal, Load, Result
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.emit import Int, Lanes, Val
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.formula_vectors import Line
from graphkiln.targets.cpu.kernels.writer import Writer

_TILES_IN_BLOCK = 22  # of keys: their scores against a panel of queries about fill the first cache


class Scores:
    """`adjusted` is a formula of `Result`, the raw score. `hidden` is true where that makes no difference."""

    def __init__(self, k: Writer, operands: Sequence[Formula], zero_nan: bool) -> None:
        self.k, self.zero_nan = k, zero_nan
        self.queries, self.keys, self.values, self.adjusted, self.hidden = operands
        *self.batch, self.query_count, self.key_count = self.adjusted.shape
        self.depth, self.features = nominal(self.queries.shape[-1]), nominal(self.values.shape[-1])
        self.dtype = self.queries.dtype
        self.microkernel = Microkernel.on(k.machine, self.dtype)
        self.block = _TILES_IN_BLOCK * self.microkernel.rows
        self.may_hide = not isinstance(self.hidden.expression, Literal)
        self.fixed_queries = self.query_count if isinstance(self.query_count, int) else None
        self.query_stop, self.key_stop = k.size(self.query_count), k.size(self.key_count)  # of this head

    def enter(self, head: Sequence[Int]) -> list[Int]:
        """Starts on one head of the batch, and gives its position in the operands."""
        return list(head)

    def adjust(self, position: Sequence[Int], axis: int, index: Int, lanes: Lanes, raw: Val) -> Val:
        expression = self.adjusted.expression
        line = Line(self.k, position, axis, expression)
        return line.value(expression, index, lanes, {Result(self.dtype): raw})

    def is_visible(self, position: Sequence[Int], axis: int, index: Int, lanes: Lanes) -> Val:
        expression = self.hidden.expression
        visible = ~Line(self.k, position, axis, expression).value(expression, index, lanes)
        return visible if lanes.mask is None else visible & lanes.mask

    def blocks(self, first: Int, stop: Int) -> Iterator[tuple[Int, Int]]:
        """Blocks of about equal size: each one's first key, and how many it has."""
        k, count, rows = self.k, stop - first, self.microkernel.rows
        blocks = k.maximum((count + self.block - 1) // self.block, 1)
        size = k.maximum((count + blocks * rows - 1) // (blocks * rows), 1) * rows
        for start in k.range(first, stop, size):
            yield start, k.minimum(stop - start, size)

    def share(self, total: Val) -> tuple[Val, Val]:
        """The factor that normalises a query's sums, and whether they count as zeros instead."""
        is_void = self.k.number(self.k.size(self.key_count), DType.INT64).eq(0)
        return 1 / total, is_void | ~(total > 0) if self.zero_nan else is_void


class PackedScores(Scores):
    """For sequences that lie end to end.

    Every operand gets a new axis 1, which is indexed by the number of a sequence's first row. Only a packed
    tensor moves along it, so the methods address packed and padded tensors alike.
    """

    def __init__(
        self, k: Writer, operands: Sequence[Formula], zero_nan: bool, spans: Formula, packs_queries: bool
    ) -> None:
        self._spans, self._packs_queries = spans, packs_queries
        q, keys, values, *scores = operands
        views = [self.like_queries(q), _packed(keys), _packed(values), *map(_padded, scores)]
        super().__init__(k, views, zero_nan)
        if packs_queries:
            self.fixed_queries = None

    def like_queries(self, x: Formula) -> Formula:
        return _packed(x) if self._packs_queries else _padded(x)

    def enter(self, head: Sequence[Int]) -> list[Int]:
        start, self.key_stop = (self.k.address(self._spans, [head[0], at])[0] for at in (START, COUNT))
        if self._packs_queries:
            self.query_stop = self.key_stop
        return [head[0], start, *head[2:]]


def _padded(x: Formula) -> Formula:
    return x.viewed((x.shape[0], 1, *x.shape[1:]))


def _packed(x: Formula) -> Formula:
    strides = (0, x.strides[-2], *x.strides[1:])
    return Formula((1, *x.shape), Load(x.buffer, x.load.offset, strides))


def finite(peak: Val) -> Val:
    """While every key so far is masked, any finite reference will do."""
    return peak.eq(-math.inf).select(0, peak)
