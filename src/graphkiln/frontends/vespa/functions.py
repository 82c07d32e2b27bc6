"""Vespa's tensor functions. A function's annotations say how each argument is read.

`Named` is an expression, `str` is a name, and `Names` is a name or several in brackets.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa import cellwise, reductions
from graphkiln.frontends.vespa.cellwise import apply
from graphkiln.frontends.vespa.language.types import MAX_LITERAL_CELLS, SCALAR, Type, cell_named, joined
from graphkiln.frontends.vespa.mapped import subsets
from graphkiln.frontends.vespa.mapped.joins import aligned, listed
from graphkiln.frontends.vespa.mapped.rows import outer_of, renamed
from graphkiln.frontends.vespa.named import (
    Axis,
    Named,
    Sizes,
    common_sizes,
    from_sorted,
    hidden_sizes,
    hide,
    index_along,
    reveal,
    scalar,
    spread,
    stored,
    to_sorted,
)
from graphkiln.ir import Array, DType, TensorType
from graphkiln.ops import Builder
from graphkiln.ops.bits import UnpackBits
from graphkiln.ops.opaque import Stateful, interpret
from graphkiln.ops.shape_rules import concrete

Names: TypeAlias = Sequence[str]
Function = TypeVar("Function", bound=Callable[..., Named])

FUNCTIONS: dict[str, Callable[..., Named]] = {}


def builtin(name: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FUNCTIONS[name or function.__name__] = function
        return function

    return register


def require_scalar(x: Named, what: str) -> Named:
    if x.type != SCALAR:
        raise ModelError(f"{what} must be a scalar, not {x.type}")
    return x


@builtin()
def reduce(g: Builder, x: Named, aggregator: str, *dimensions: str) -> Named:
    return reductions.reduce(g, x, aggregator, dimensions)


def _aggregate(aggregator: str) -> Callable[..., Named]:
    def function(g: Builder, x: Named, *dimensions: str) -> Named:
        return reduce(g, x, aggregator, *dimensions)

    return function


def _mark(aggregator: str) -> Callable[..., Named]:
    """`argmax` or `argmin`: ones where the extreme is."""

    def function(g: Builder, x: Named, *dimensions: str) -> Named:
        return apply(g, "==", x, reduce(g, x, aggregator, *dimensions))

    return function


FUNCTIONS.update({name: _aggregate(name) for name in reductions.AGGREGATORS if name not in cellwise.BINARY})
FUNCTIONS.update(argmax=_mark("max"), argmin=_mark("min"))


@builtin("if")
def choose(g: Builder, condition: Named, a: Named, b: Named, hint: Named | None = None) -> Named:
    if hint and (hint.axes or hint.value.data is None or not 0 <= float(hint.value.data) <= 1):
        raise ModelError("the fourth argument of 'if' is a probability: a number from 0 to 1")
    return cellwise.choose(g, reduce(g, condition, "sum"), a, b)


@builtin()
def switch(g: Builder, subject: Named, *branches: Named) -> Named:
    *cases, result = branches
    for case, then in reversed(list(zip(cases[::2], cases[1::2], strict=True))):
        result = choose(g, apply(g, "==", subject, case), then, result)
    return result


@builtin()
def rename(g: Builder, x: Named, old: Names, new: Names) -> Named:
    if len(old) != len(new):
        raise ModelError(f"cannot rename {len(old)} dimension(s) to {len(new)}")
    x.type.require(old)
    names = dict(zip(old, new, strict=True))
    type = Type.of(x.type.cell, ((names.get(name, name), size) for name, size in x.type.all_dimensions))
    axes: dict[Axis, Axis] = dict([*names.items(), *renamed(x, names).items()])
    factors = tuple(factor.relabelled(axes, factor.type) for factor in x.factors)
    return Named(x.value, x.relabelled(axes, type).axes, type, factors)


@builtin()
def concat(g: Builder, a: Named, b: Named, dimension: str) -> Named:
    if dimension in (*a.type.mapped, *b.type.mapped):
        raise ModelError(f"cannot concat along {dimension!r}, which is a mapped dimension")
    lengths = [x.type.sizes.get(dimension, 1) for x in (a, b)]
    others = joined(*(x.type.without([dimension] if dimension in x.type.names else []) for x in (a, b)))
    cells = {x.type.cell for x in (a, b) if x.type != SCALAR} or {"double"}
    cell = cells.pop() if len(cells) == 1 else ("double" if "double" in cells else "float")
    type = Type.of(cell, [*others.all_dimensions, (dimension, sum(lengths))])
    a, b = aligned(g, [a, b])
    sizes = common_sizes([a, b]) | {dimension: sum(lengths)}
    parts = [
        spread(g, Named(g.cast(stored(g, x.value, cell), type.dtype), x.axes), sizes | {dimension: length})
        for x, length in zip((a, b), lengths, strict=True)
    ]
    return Named(g.concat(parts, list(sizes).index(dimension)), tuple(sizes), type)


@builtin()
def cell_cast(g: Builder, x: Named, cell: str) -> Named:
    if cell_named(cell) != "double" and x.type == SCALAR:
        raise ModelError(f"a scalar is always a double, and cannot be cast to {cell}")
    if cell == x.type.cell:
        return x
    return Named(stored(g, x.value, cell), x.axes, Type.of(cell, x.type.all_dimensions))


@builtin()
def expand(g: Builder, x: Named, dimension: str) -> Named:
    return apply(g, "*", x, Named(scalar(g, 1).value, (), Type.of("int8", [(dimension, 1)])))


@builtin()
def matmul(g: Builder, a: Named, b: Named, dimension: str) -> Named:
    return reduce(g, apply(g, "*", a, b), "sum", dimension)


@builtin()
def xw_plus_b(g: Builder, x: Named, w: Named, b: Named, dimension: str) -> Named:
    return apply(g, "+", matmul(g, x, w, dimension), b)


@builtin()
def l1_normalize(g: Builder, x: Named, dimension: str) -> Named:
    return apply(g, "/", x, reduce(g, x, "sum", dimension))


@builtin()
def l2_normalize(g: Builder, x: Named, dimension: str) -> Named:
    return apply(g, "/", x, apply(g, "sqrt", matmul(g, x, x, dimension)))


@builtin()
def softmax(g: Builder, x: Named, dimension: str) -> Named:
    return l1_normalize(g, apply(g, "exp", x), dimension)


def _require_indexed(dimension: str, *operands: Named) -> None:
    for x in operands:
        x.type.require([dimension])
        if dimension in x.type.mapped:
            raise ModelError(f"dimension {dimension!r} of {x.type} must be indexed here")


@builtin()
def euclidean_distance(g: Builder, a: Named, b: Named, dimension: str) -> Named:
    _require_indexed(dimension, a, b)
    gap = apply(g, "-", a, b)
    return apply(g, "sqrt", matmul(g, gap, gap, dimension))


@builtin()
def cosine_similarity(g: Builder, a: Named, b: Named, dimension: str) -> Named:
    _require_indexed(dimension, a, b)
    squares = apply(g, "*", matmul(g, a, a, dimension), matmul(g, b, b, dimension))
    return apply(g, "/", matmul(g, a, b, dimension), apply(g, "sqrt", squares))


@builtin()
def unpack_bits(g: Builder, x: Named, cell: str = "float", order: str = "big") -> Named:
    if x.type.cell != "int8":
        raise ModelError(f"unpack_bits needs int8 cells, not {x.type}")
    if order not in ("big", "little"):
        raise ModelError(f"the order of bits is big or little, not {order!r}")
    if not x.type.dimensions:
        raise ModelError(f"unpack_bits needs an indexed dimension, and {x.type} has none")
    (last, size), outer = x.type.dimensions[-1], hidden_sizes(x)
    type = Type.of(cell_named(cell), (dict(x.type.all_dimensions) | {last: 8 * size}).items())
    packed = g.cast(to_sorted(g, x, outer), DType.INT8)
    return from_sorted(g, g.emit(UnpackBits("big" if order == "big" else "little"), packed), type, outer)


@builtin()
def cell_order(g: Builder, x: Named, order: str) -> Named:
    if order not in ("max", "min"):
        raise ModelError(f"cells are ordered by max or min, not {order!r}")
    if x.type.mapped:
        return subsets.cell_places(g, *listed(g, x), descending=order == "max")
    type, outer = joined(x.type), hidden_sizes(x)
    cells = g.reshape(g.cast(to_sorted(g, x, outer), type.dtype), [*outer.values(), math.prod(type.shape)])
    places = reductions.ranks(g, -cells if order == "max" else cells)
    return from_sorted(g, stored(g, places, type.cell), type, outer)


@builtin()
def top(g: Builder, count: Named, x: Named) -> Named:
    if x.type.dimensions or not x.type.mapped:
        raise ModelError(f"top needs a tensor whose dimensions are all mapped, not {x.type}")
    x, rows = listed(g, x, outer_of(x, require_scalar(count, "the count of top")))
    places = subsets.cell_places(g, x, rows, descending=True)
    best, _ = subsets.filtered(g, x, rows, apply(g, "<", places, count))
    return Named(best.value, best.axes, places.type)


def pattern(g: Builder, name: str, type: Type, documents: Sizes) -> Named:
    """`range`, `diag` or `random`."""
    if name == "random":
        shape = (*documents.values(), *type.shape)
        (noise,) = interpret(g, _noise, [g.constant(shape)], TensorType(DType.FLOAT64, shape), kind=Stateful)
        return from_sorted(g, stored(g, noise, type.cell), type, documents)
    axes = hide(type)
    first, *others = (index_along(g, axes[name], size) for name, size in type.dimensions)
    cells = first if name == "range" else scalar(g, 1)
    for index in others:
        if name == "range":
            cells = apply(g, "+", cells, index)
        else:
            cells = apply(g, "&&", cells, apply(g, "==", first, index))
    return reveal(g, cells, axes, type)


def _noise(shape: Array) -> Array:
    return np.random.default_rng().random(tuple(shape))


def from_cells(
    g: Builder, type: Type, numbers: Mapping[int, float], computed: Mapping[int, Named], rows: Sizes
) -> Named:
    """A literal tensor, from some of its cells by position. The rest are 0. `rows` is a mapped one's axis."""
    if (count := math.prod((*concrete(list(rows.values())), *type.shape))) > MAX_LITERAL_CELLS:
        raise ModelError(f"{type} is past the limit of {MAX_LITERAL_CELLS} cells for a literal")
    known = np.zeros(count)
    known[list(numbers)] = list(numbers.values())
    outer = hidden_sizes(*computed.values())
    parts, start = [], 0  # runs of numbers, with a computed cell after each
    for position in [*sorted(computed), count]:
        if start < position:
            parts.append(g.broadcast(g.constant(known[start:position]), [*outer.values(), position - start]))
        if position < count:
            cell = require_scalar(computed[position], "a cell")
            parts.append(g.cast(spread(g, cell, outer), DType.FLOAT64)[..., None])
        start = position + 1
    cells = g.concat(parts, -1) if parts else g.constant(known)
    return from_sorted(g, stored(g, cells, type.cell), type, outer | rows)
