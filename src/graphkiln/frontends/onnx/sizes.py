"""Keeps dimensions simple. Generated code is fast where it can prove that sizes are equal."""

from __future__ import annotations

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.tensors import MAX_RANK
from graphkiln.ir import Dim, DType, ReadSizes, Symbol, Value, dims
from graphkiln.ir.dims import MAX_SIZE
from graphkiln.ops import Builder


def usually(g: Builder, a: Dim, b: Dim, *, for_any_data: bool = False) -> bool:
    """Whether the code may rely on `a <= b`, which all but odd inputs satisfy. A guard then holds it.

    Sizes that depend on data take odd values all the time, so they need `for_any_data`, and no variant
    relies on them.
    """
    if dims.known_le(a, b) or _holds_on_every_trip(g, b - a):
        return True
    may_rely_on_data = for_any_data and g.examples is None
    if dims.known_le(b + 1, a) or (dims.depends_on_data(b - a) and not may_rely_on_data):
        return False
    if (gap := g.example_of(g.constant(b - a))) is not None and gap < 0:
        return False
    g.require(a, "<=", b, "this code is for a size of {} that is at most {}", a, b, guard=True)
    return True


def _holds_on_every_trip(g: Builder, gap: Dim) -> bool:
    """Whether `gap` is never negative, given that each loop's counter is below its limit."""
    for counter, limit in (scope.counter for scope in reversed(g.scopes) if scope.counter):
        if counter in dims.symbols_of(gap):
            gap = dims.substitute(gap, {counter: limit - 1 - Symbol("trips left")})
            if dims.known_le(0, gap):
                return True
    return False


def settled(g: Builder, size: Dim) -> Dim:
    """A size, checked not to be negative. One that depends on data becomes a plain symbol.

    Formulas over such sizes prove nothing, and multiply out to a great length.
    """
    size = g.as_size(size)
    return _as_symbol(g, size) if dims.depends_on_data(size) and not isinstance(size, Symbol) else size


def _as_symbol(g: Builder, size: Dim) -> Dim:
    known, key = g.scopes[-1].known, (_as_symbol, size)
    if key not in known:
        highest = min(dims.bounds(size)[1], 1 if dims.known_le(size, 1) else MAX_SIZE)
        symbol = Symbol("size", 0, highest, late=True, steady=not dims.depends_on_data(size))
        g.require(size, "<=", MAX_SIZE, "a size of {} is too large", size)
        g.emit_all(ReadSizes((symbol,)), g.constant([size], DType.INT64))
        known[key] = (g.constant(symbol),)
    return one_size(g, known[key][0])


def with_short_sizes(g: Builder, x: Value) -> Value:
    """`x`, with a symbol for each size whose formula has grown long. Each further node might double it."""
    for axis, size in enumerate(x.shape):
        if dims.length_of(size) > dims.MAX_FORMULA_LENGTH:
            x = g.narrow(x, axis, 0, _as_symbol(g, size))
    return x


def axis_values(g: Builder, x: Value) -> list[Dim]:
    """The elements of a tensor that has one for each axis of another, such as a shape."""
    if isinstance(x.tensor.size, int) and x.tensor.size > MAX_RANK:
        raise ModelError(f"a rank of {x.tensor.size} is over the limit of {MAX_RANK}")
    return g.sizes_in(x)


def one_size(g: Builder, x: Value) -> Dim:
    """The only element of an integer tensor, as a dimension."""
    return g.sizes_in(scalar(g, x))[0]


def scalar(g: Builder, x: Value) -> Value:
    """Exporters often give a vector of one element where ONNX asks for a scalar."""
    if isinstance(x.tensor.size, int) and x.tensor.size != 1:
        raise ModelError(f"expected one element, not {x.type}")
    return g.reshape(x, ())
