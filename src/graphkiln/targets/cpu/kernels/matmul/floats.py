"""Chooses the microkernel for a product of floats, and converts the left operand to suit it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphkiln.ir import Dim, DType, Graph, Node
from graphkiln.ops import Attention, MatMul
from graphkiln.ops.packing import PackedAttention
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.isa.microkernels.scaled_int16 import ScaledInt16
from graphkiln.targets.cpu.isa.scaled_blocks import is_uneven, row_shares
from graphkiln.targets.cpu.kernels.matmul.packing import microkernel_for
from graphkiln.targets.cpu.kernels.matmul.row_conversion import converted_rows

_MOST_UNEVEN = 8  # so that inputs that are uneven the other way cost at most 3 of the 11 bits
_LEAST_FACTOR = 2.0**-40  # not 0, which would make an infinite input NaN


class FloatProduct(NamedTuple):
    microkernel: Microkernel
    right: Formula
    factors: Formula | None = None  # what each position in depth of `right` has been divided by

    def left(self, s: Scheduler, stored: Formula) -> Formula:
        if self.factors:
            stored = apply("mul", stored, self.factors.viewed((*(1,) * (stored.rank - 1), stored.shape[-1])))
        return converted_rows(s, stored, self.microkernel)


def float_product(
    s: Scheduler, dtype: DType, right: Formula, rows: Dim, columns: Dim, *, may_round: bool = True
) -> FloatProduct:
    """Weights that are too uneven to round to 16 bits are evened out, by moving a factor to the left operand.

    An input then takes as much of its row's precision as its products deserve, however large it is.
    """
    microkernel = microkernel_for(s, dtype, right, rows, columns, may_round=may_round)
    weights = right.array() if isinstance(microkernel, ScaledInt16) else None
    if weights is None or not is_uneven(weights, _MOST_UNEVEN):
        return FloatProduct(microkernel, right)
    factors = np.clip(row_shares(weights) * _MOST_UNEVEN / 2, _LEAST_FACTOR, 1)
    return FloatProduct(
        microkernel,
        Formula.constant(weights.astype(np.float32) / factors[:, None]),
        Formula.constant(factors),
    )


def opening_products(graph: Graph) -> set[Node]:
    """Those that feed the first of several attentions, and the one that takes its result.

    Each later attention can magnify an error, by tipping which key a query favours. So these are worth their
    float32: their errors can outweigh all the others, and they take a small share of the time.
    """
    attentions = [node for node in graph.nodes if isinstance(node.op, Attention | PackedAttention)]
    if len(attentions) < 2:
        return set()
    first, found = attentions[0], set()
    pending, seen = [x.producer for x in first.inputs], set()
    while pending:
        if isinstance((node := pending.pop()).op, MatMul):
            found.add(node)
        elif node not in seen:
            seen.add(node)
            pending += [x.producer for x in node.inputs]
    later = graph.nodes[graph.nodes.index(first) :]
    return found.union([node for node in later if isinstance(node.op, MatMul)][:1])
