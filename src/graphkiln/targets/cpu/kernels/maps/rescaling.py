"""The arithmetic that takes an integer product back to bytes. It becomes that product's epilogue."""

from __future__ import annotations

import numpy as np

from graphkiln.ir import DType, Node, Value
from graphkiln.ops.quantisation import BYTES, Rescale
from graphkiln.ops.shape_rules import common_shape
from graphkiln.schedule.expressions import Apply
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.targets.cpu.kernels.lowerings import lowers

_FLOAT = DType.FLOAT32
_FITS_INT32 = 2.0**30  # with room for rounding and a zero point


@lowers(Rescale)
def _lower_rescale(s: Scheduler, node: Node) -> Formula:
    """Its numbers are read from memory, so that layers which differ only in them share their code."""
    op, (shift, *terms) = node.op, node.inputs

    def number(value: float, dtype: DType = _FLOAT) -> Formula:
        return Formula.constant(np.full((1,) * node.output.rank, value, dtype.numpy))

    def applied(function: str, dtype: DType, *operands: Formula) -> Formula:
        shape = common_shape(*(x.shape for x in operands))
        return Formula(shape, Apply(function, tuple(x.expression for x in operands), dtype, node.origin))

    total = s.store(shift)
    for x, factor in zip(terms[::2], terms[1::2], strict=True):
        # Bytes come from memory, so that another product does not store its sums for this to read.
        whole = s.store(x) if x.dtype in BYTES else s[x]
        total = applied("fma", _FLOAT, whole.cast(_FLOAT), s.store(factor), total)
    if op.dtype.is_float or op.high + op.zero < op.dtype.extremes[1] or not _largest(node) < _FITS_INT32:
        total = applied("at_most", _FLOAT, total, number(op.high))
    if op.dtype.is_float or op.zero < 0 or op.low + op.zero > op.dtype.extremes[0]:  # or saturating does it
        total = applied("at_least", _FLOAT, total, number(op.low))
    if op.dtype.is_float:
        return apply("round", total)
    steps = applied("nearest", DType.INT32, total)
    if op.zero:
        steps = apply("add", steps, number(op.zero, DType.INT32))
    return applied(f"saturate_{op.dtype}", op.dtype, steps)


def _largest(node: Node) -> float:
    """A bound on the magnitude of a `Rescale`'s sum, before it is clipped."""

    def magnitude(x: Value) -> float:
        if x.data is not None:
            return float(np.abs(x.data.astype(np.float64)).max(initial=0))
        if x.dtype.is_integer:
            return max(map(abs, x.dtype.extremes))
        op = x.producer.op
        return max(abs(op.low + op.zero), abs(op.high + op.zero)) if isinstance(op, Rescale) else np.inf

    shift, *terms = map(magnitude, node.inputs)
    return shift + sum(x * factor for x, factor in zip(terms[::2], terms[1::2], strict=True))
