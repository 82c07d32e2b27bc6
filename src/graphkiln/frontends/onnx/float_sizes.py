"""Follows sizes through floating-point arithmetic, as in `int(floor(float(height) * 0.5))`.

Floats hold small whole numbers exactly, and such numbers over powers of two. Within that range the result
is an integer expression of the sizes, and a guard keeps a run within it. Any other result becomes a symbol.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphkiln.frontends.onnx.sizes import usually
from graphkiln.ir import Array, Constant, Dim, DType, ReadSizes, Sizes, Symbol, Value, dims
from graphkiln.ir.dims import MAX_SIZE
from graphkiln.ir.folding import MAX_SYMBOLIC_ELEMENTS, symbolic_elements
from graphkiln.ops import Builder, Cast, Elementwise, Gather, Reduce
from graphkiln.ops.shape_rules import concrete

_LARGEST_EXACT = 1 << 24
_LARGEST_FACTOR = 1 << 12  # a constant with more digits, such as 0.1, leaves too few for the size
_MAX_NODES = 64
_ARITHMETIC = (Cast, Constant, Elementwise, Gather, Reduce, Sizes)


class _Inexact(Exception):
    """The floats may differ from any integer expression."""


@dataclass(frozen=True)
class _Ratio:
    above: Dim
    below: int = 1

    def exact(self) -> _Ratio:
        """Any other quotient has been rounded, though never as far as the next whole number."""
        if self.below.bit_count() != 1 or self.below > _LARGEST_EXACT:
            raise _Inexact
        return self


def truncated_sizes(g: Builder, x: Value) -> Array | None:
    """The whole parts of a float tensor's elements as dimensions, if only the inputs' sizes decide them."""
    if x.data is not None or not _is_made_of_sizes(x):
        return None
    expressions = _as_expressions(g, x)
    return _as_symbols(g, x) if expressions is None else expressions


def _is_made_of_sizes(x: Value) -> bool:
    sources, seen = [x], {x}
    for value in sources:
        op, inputs = value.producer.op, value.producer.inputs
        is_arithmetic = op.moves_data or isinstance(op, _ARITHMETIC)
        if not is_arithmetic or any(map(dims.depends_on_data, op.uses)) or len(seen) > _MAX_NODES:
            return False
        if not isinstance(size := value.tensor.size, int) or size > MAX_SYMBOLIC_ELEMENTS:
            return False
        sources += [operand for operand in inputs if operand not in seen]
        seen.update(inputs)
    return True


def _as_symbols(g: Builder, x: Value) -> Array | None:
    whole = g.flatten(g.cast(x, DType.INT64))
    known, key = g.scopes[-1].known, (_as_symbols, whole)
    if key not in known:
        name, count = x.name or "size", g.assume(whole.shape[0])
        symbols = tuple(Symbol(f"{name}[{i}]", -MAX_SIZE, late=True, steady=True) for i in range(count))
        g.emit_all(ReadSizes(symbols), whole)
        known[key] = (g.constant(symbols, DType.INT64),)
    sizes = g.sizes_in(known[key][0])
    if not all(usually(g, dims.maximum(size, -size), MAX_SIZE - 1) for size in sizes):  # else it was clamped
        return None
    return np.array(sizes, object).reshape(concrete(x.shape))


def _as_expressions(g: Builder, x: Value) -> Array | None:
    tracer = _Tracer()
    try:
        ratios = tracer.ratios(x)
    except _Inexact:
        return None
    for size in tracer.held:
        if not (usually(g, size, _LARGEST_EXACT) and usually(g, -_LARGEST_EXACT, size)):
            return None
    if not all(usually(g, 0, ratio.above) for ratio in ratios.flat):
        return None
    return np.array([ratio.above // ratio.below for ratio in ratios.flat], object).reshape(ratios.shape)


class _Tracer:
    """Repeats a computation in floats with exact fractions of sizes."""

    def __init__(self) -> None:
        self.held: dict[Dim, None] = {}  # the integers that a float has to hold exactly
        self._traced: dict[Value, Array] = {}

    def ratios(self, x: Value) -> Array:
        if x not in self._traced:
            self._traced[x] = np.asarray(self._trace(x), object)
            held = dict.fromkeys(ratio.above for ratio in self._traced[x].flat)
            if any(dims.length_of(size) > dims.MAX_FORMULA_LENGTH for size in held):
                raise _Inexact
            self.held |= held
        return self._traced[x]

    def _trace(self, x: Value) -> object:
        op, inputs = x.producer.op, x.producer.inputs
        if (known := symbolic_elements(x)) is not None:
            return np.frompyfunc(_Ratio, 1, 1)(known)
        if x.dtype not in (DType.FLOAT32, DType.FLOAT64):
            raise _Inexact
        if x.data is not None:
            return np.frompyfunc(_of_number, 1, 1)(x.data)
        if isinstance(op, Cast):
            return self.ratios(inputs[0])  # a rounded quotient stays one, in either float type
        if isinstance(op, Elementwise):
            operands = [self.ratios(operand) for operand in inputs]
            return np.frompyfunc(lambda *ratios: self._apply(op.function, *ratios), len(inputs), 1)(*operands)
        if isinstance(op, Gather) and all(index.data is not None for index in inputs[1:]):
            return op.evaluate(self.ratios(inputs[0]), *(np.asarray(i.data) for i in inputs[1:]))
        if op.moves_data and not op.uses:
            return op.evaluate(*(self.ratios(operand) for operand in inputs))
        raise _Inexact

    def _apply(self, function: str, *operands: _Ratio) -> _Ratio:
        a = operands[0]
        if function == "floor":
            return _Ratio(a.above // a.below)
        if function == "ceil":
            return _Ratio(dims.ceil_div(a.above, a.below))
        a, b = a.exact(), operands[-1].exact()
        if function == "mul":
            return _Ratio(a.above * b.above, a.below * b.below).exact()
        if function == "div" and isinstance(b.above, int) and b.above > 0:
            return _Ratio(a.above * b.below, a.below * b.above)
        if function in ("add", "sub"):
            below = max(a.below, b.below)
            left, right = a.above * (below // a.below), b.above * (below // b.below)
            return _Ratio(left + right if function == "add" else left - right, below)
        raise _Inexact


def _of_number(number: float) -> _Ratio:
    if not np.isfinite(number):
        raise _Inexact
    above, below = number.as_integer_ratio()
    if below > 1 and max(abs(above), below) > _LARGEST_FACTOR:
        raise _Inexact
    return _Ratio(above, below)
