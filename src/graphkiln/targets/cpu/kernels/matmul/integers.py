"""Chooses the instruction for a product of small integers, and converts the left operand to suit it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Dim, DType, Value
from graphkiln.ops.quantisation import BYTES
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.strides import with_innermost
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.matmul.packing import microkernel_for

SMALL_INTEGERS = frozenset([*BYTES, DType.INT16])


class IntegerOperand(NamedTuple):
    """`x - zero` is the value less its zero point. `x` alone is what is multiplied."""

    value: Value
    x: Formula
    zero: Formula  # a scalar
    microkernel: Microkernel

    def stored(self, s: Scheduler, axis: int) -> Formula:
        """`x` in memory, with `axis` innermost."""
        if self.x is s[self.value]:
            return s.contiguous(self.value, axis)
        return s.copy(self.x, with_innermost(self.x.order(), axis % self.x.rank))

    def corrected(self, sums: Formula, weights: Formula, summed_axes: Iterable[int]) -> Formula:
        """Takes out what `zero` added to the sums. Their last axis is that of the weights."""
        zero, array = self.zero.array(), weights.array()
        if zero is not None and not zero:
            return sums
        assert array is not None
        totals = array.sum(tuple(summed_axes), np.int32, keepdims=True)
        totals = totals.reshape((1,) * (sums.rank - totals.ndim) + totals.shape)
        if zero is not None:
            return apply("sub", sums, Formula.constant(totals * zero.astype(np.int32)))
        factor = self.zero.viewed((1,) * sums.rank).cast(DType.INT32)
        return apply("sub", sums, apply("mul", Formula.constant(totals), factor))


def integer_operand(
    s: Scheduler,
    value: Value,
    weights: Formula,
    rows: Dim,
    zero_point: Value | None = None,
    columns: Dim | None = None,
) -> IntegerOperand:
    """`weights` is `[..., depth, columns]`. `columns` is given if they are multiplied in groups."""
    x = s[value]
    microkernel = microkernel_for(s, x.dtype, weights, rows, columns)
    zero = Formula.filled((), 0, x.dtype) if zero_point is None else s.store(zero_point).viewed(())
    if (wanted := microkernel.left_dtype) in BYTES:
        return IntegerOperand(value, _as_bytes(x, wanted), _as_bytes(zero, wanted), microkernel)
    x = x.cast(DType.INT16)
    if (known := zero.array()) is None or known:
        x = apply("sub", x, zero.viewed((1,) * x.rank).cast(DType.INT16))
    return IntegerOperand(value, x, Formula.filled((), 0, DType.INT16), microkernel)


def _as_bytes(x: Formula, dtype: DType) -> Formula:
    """Flipping the top bit moves between signed and unsigned bytes by adding or subtracting 128."""
    if x.dtype is dtype:
        return x
    top_bit = np.uint8(0x80).view(dtype.numpy)
    if (array := x.array()) is not None and not x.rank:
        return Formula.filled((), array.view(dtype.numpy) ^ top_bit, dtype)
    return apply("xor", x.cast(dtype), Formula.filled(x.shape, top_bit, dtype))
