"""IR values with named axes, which are what expressions are lowered to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.language.types import MAX_CELLS, SCALAR, Type
from graphkiln.ir import Dim, DType, Value
from graphkiln.ops import Bitcast, Builder

_USUAL_DOCUMENTS = 1000  # stands in for their number where sizes are compared


class Hidden:
    """An axis with no name: the documents, the cells that a lambda is run for, or a mapped tensor's rows."""

    def follows(self, axis: Hidden) -> bool:
        """Whether a step along it may be a step along `axis`."""
        return self is axis


DOCUMENTS = Hidden()

Axis: TypeAlias = str | Hidden
Sizes: TypeAlias = dict[Axis, Dim]


@dataclass(frozen=True, eq=False, slots=True)
class Named:
    """A Vespa value for every position along some hidden axes.

    `axes` names the axes of `value`, in any order, so that a rename moves nothing. A dimension of size 1
    has no axis. The element type of `value` is any that holds the cells exactly.
    """

    value: Value
    axes: tuple[Axis, ...] = ()
    type: Type = SCALAR
    factors: tuple[Named, ...] = ()  # what it is the product of, so that a sum need not read `value`

    @property
    def sizes(self) -> Sizes:
        return dict(zip(self.axes, self.value.shape, strict=True))

    def relabelled(self, axes: Mapping[Any, Axis], type: Type) -> Named:
        return Named(self.value, tuple(axes.get(axis, axis) for axis in self.axes), type)


def scalar(g: Builder, number: float) -> Named:
    return Named(g.constant(number, DType.FLOAT64))


def own_sizes(type: Type) -> Sizes:
    """Of the dimensions that have an axis."""
    return {name: size for name, size in type.dimensions if size > 1}


def cell_count(sizes: Sizes) -> int:
    """An estimate, to compare tensors by."""
    return math.prod(size if isinstance(size, int) else _USUAL_DOCUMENTS for size in sizes.values())


def from_sorted(g: Builder, value: Value, type: Type, outer: Sizes | None = None) -> Named:
    """`value` has the axes of `outer`, and then the cells in Vespa's order."""
    sizes = (outer or {}) | own_sizes(type)
    return Named(g.reshape(value, list(sizes.values())), tuple(sizes), type)


def to_sorted(g: Builder, tensor: Named, outer: Sizes) -> Value:
    """The axes of `outer`, and then one for each dimension in Vespa's order."""
    value = spread(g, tensor, outer | own_sizes(tensor.type))
    return g.reshape(value, (*outer.values(), *tensor.type.shape))


def hidden_sizes(*tensors: Named) -> Sizes:
    return {axis: size for axis, size in common_sizes(tensors).items() if isinstance(axis, Hidden)}


def common_sizes(tensors: Sequence[Named]) -> Sizes:
    """All their axes, in an order that leaves the largest tensor as it lies."""
    sizes: Sizes = {}
    for tensor in sorted(tensors, key=lambda tensor: -cell_count(tensor.sizes)):
        sizes |= tensor.sizes
    _require_within_limit(sizes)
    return {DOCUMENTS: sizes[DOCUMENTS]} | sizes if DOCUMENTS in sizes else sizes


def arranged(g: Builder, tensor: Named, axes: Sequence[Axis] | Sizes) -> Value:
    """With its axes in this order, and of size 1 where it lacks one."""
    if tuple(axes) == tensor.axes:
        return tensor.value
    sizes = tensor.sizes
    value = g.transpose(tensor.value, [tensor.axes.index(axis) for axis in axes if axis in sizes])
    return g.reshape(value, [sizes.get(axis, 1) for axis in axes])


def spread(g: Builder, tensor: Named, sizes: Sizes) -> Value:
    """With its axes in this order, and repeated along those that it lacks."""
    _require_within_limit(sizes)
    return g.broadcast(arranged(g, tensor, sizes), list(sizes.values()))


def _require_within_limit(sizes: Sizes) -> None:
    """Each type is within it, but hidden axes multiply a type's cells."""
    if math.prod(size for size in sizes.values() if isinstance(size, int)) > MAX_CELLS:
        raise ModelError("with the generators and lambdas around it, this is past the limit of 2^40 cells")


def stored(g: Builder, value: Value, cell: str) -> Value:
    """The numbers that cells of this type keep of `value`."""
    if cell == "double" or value.dtype is DType.BOOL:
        return value
    if cell == "int8":
        return g.cast(value, DType.INT8)
    if value.dtype in (DType.INT8, DType.BFLOAT16):
        return value
    value = g.cast(value, DType.FLOAT32)
    if cell == "float":
        return value
    truncated = g.emit(Bitcast(DType.UINT32), value) & 0xFFFF0000  # Vespa does not round to bfloat16
    return g.emit(Bitcast(DType.FLOAT32), truncated)


def hide(type: Type) -> dict[str, Hidden]:
    """A hidden axis for each dimension, along which to run a scalar expression for every cell."""
    return {name: Hidden() for name in type.names}


def reveal(g: Builder, cells: Named, axes: Mapping[str, Hidden], type: Type) -> Named:
    """The tensor whose cells a scalar expression gave along the axes from `hide`."""
    named = cells.relabelled({axis: name for name, axis in axes.items()}, type)
    sizes = named.sizes | own_sizes(type)
    named = Named(stored(g, named.value, type.cell), named.axes)
    return Named(spread(g, named, sizes), tuple(sizes), type)


def index_along(g: Builder, axis: Axis, size: Dim) -> Named:
    return scalar(g, 0) if size == 1 else Named(g.iota(size), (axis,))
