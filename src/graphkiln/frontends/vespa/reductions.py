"""`reduce`, with sums of products as matrix multiplications."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence, Set

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.language.types import Type, joined
from graphkiln.frontends.vespa.mapped import groups
from graphkiln.frontends.vespa.mapped.rows import rows_of
from graphkiln.frontends.vespa.named import (
    DOCUMENTS,
    Axis,
    Hidden,
    Named,
    Sizes,
    arranged,
    cell_count,
    common_sizes,
    own_sizes,
    spread,
)
from graphkiln.ir import DType, Value, dims
from graphkiln.ops import Builder, Sort
from graphkiln.ops.reductions import Combiner

AGGREGATORS = ("avg", "count", "max", "median", "min", "prod", "sum")

_COMBINERS: dict[str, Combiner] = {"avg": "add", "max": "max", "min": "min", "prod": "mul", "sum": "add"}


def reduce(g: Builder, x: Named, aggregator: str, names: Sequence[str]) -> Named:
    if aggregator not in AGGREGATORS:
        raise ModelError(f"unknown aggregator {aggregator!r}; choose from {', '.join(AGGREGATORS)}")
    names = names or x.type.all_names
    type = joined(x.type.without(names))
    if type.mapped != x.type.mapped:
        return _over_mapped(g, x, aggregator, [name for name in names if name in x.type.names], type)
    count = math.prod(x.type.sizes[name] for name in names)
    axes = {axis for axis in x.axes if axis in names}
    if aggregator == "count":
        sizes: Sizes = {rows: rows.size for rows in rows_of(x)}
        sizes |= own_sizes(type)
        return Named(spread(g, Named(g.constant(count, type.dtype)), sizes), tuple(sizes), type)
    if not axes:
        return Named(x.value, x.axes, type, x.factors)
    if aggregator == "median":
        result = _median(g, _converted(g, x, type.dtype), axes, count)
    elif x.factors and _COMBINERS[aggregator] == "add":
        result = _sum_of_products(g, [_converted(g, factor, x.type.dtype) for factor in x.factors], axes)
    else:
        dtype = x.type.dtype.wide if aggregator in ("max", "min") else type.dtype
        result = _combined(g, _converted(g, x, dtype), _COMBINERS[aggregator], axes)
    value = g.cast(result.value, type.dtype) / count if aggregator == "avg" else result.value
    return Named(value, result.axes, type)


def _over_mapped(g: Builder, x: Named, aggregator: str, indexed: Sequence[str], type: Type) -> Named:
    """All blocks are of one size, so each can be reduced by itself first."""
    if aggregator == "median":
        return groups.median(g, x, type)
    if indexed:
        x = reduce(g, x, aggregator, indexed)
    elif aggregator == "count":
        x = Named(spread(g, Named(g.constant(1, type.dtype)), x.sizes), x.axes, x.type)
    return groups.combined(g, x, _COMBINERS.get(aggregator, "add"), type, averages=aggregator == "avg")


def ranks(g: Builder, x: Value) -> Value:
    """Each element's place in ascending order along the last axis. Ties keep their order, and NaN is last."""
    order = Sort(x.rank - 1, x.shape[-1])
    return g.emit(order, g.emit(order, x))


def _converted(g: Builder, x: Named, dtype: DType) -> Named:
    return Named(g.cast(x.value, dtype), x.axes)


def _combined(g: Builder, x: Named, combiner: Combiner, axes: Set[Axis]) -> Named:
    positions = [position for position, axis in enumerate(x.axes) if axis in axes]
    kept = tuple(axis for axis in x.axes if axis not in axes)
    return Named(g.squeeze(g.reduce(combiner, x.value, positions), positions), kept)


def _median(g: Builder, x: Named, axes: Set[Axis], count: int) -> Named:
    kept = {axis: size for axis, size in x.sizes.items() if axis not in axes}
    rows = g.reshape(arranged(g, x, [*kept, *(a for a in x.axes if a in axes)]), [*kept.values(), count])
    ordered = g.take_along(rows, -1, g.emit(Sort(len(kept), count), rows))
    middle = ordered[..., count // 2]
    if count % 2 == 0:
        middle = ordered[..., count // 2 - 1] / 2 + middle / 2
    last = ordered[..., -1]  # where any NaN sorts
    return Named(g.where(g.apply("isnan", last), last, middle), tuple(kept))


def _sum_of_products(g: Builder, factors: list[Named], summed: Set[Axis]) -> Named:
    """Multiplies the pair with the smallest result each time, summing the axes that no other factor has."""

    def finished(pair: Sequence[Named]) -> Set[Axis]:
        return summed - {axis for factor in factors if factor not in pair for axis in factor.axes}

    def result_size(pair: Sequence[Named]) -> int:
        gone = finished(pair)
        return cell_count({axis: size for axis, size in common_sizes(pair).items() if axis not in gone})

    while len(factors) > 1:
        a, b = min(itertools.combinations(factors, 2), key=result_size)
        factors = [_contract(g, a, b, finished([a, b])), *(x for x in factors if x not in (a, b))]
    return factors[0]


def _has_documents(x: Named) -> bool:
    return any(isinstance(axis, Hidden) and axis.follows(DOCUMENTS) for axis in x.axes)


def _contract(g: Builder, a: Named, b: Named, summed: Set[Axis]) -> Named:
    a, b = _combined(g, a, "add", summed - set(b.axes)), _combined(g, b, "add", summed - set(a.axes))
    # Weights belong on the right, where a target packs them, and documents on the left.
    a, b = sorted((a, b), key=lambda x: (x.value.data is not None, not _has_documents(x)))
    inner = {axis: size for axis, size in a.sizes.items() if axis in summed}
    batch = {axis: size for axis, size in a.sizes.items() if axis in b.axes and axis not in summed}
    rows = {axis: size for axis, size in a.sizes.items() if axis not in b.axes}
    columns = {axis: size for axis, size in b.sizes.items() if axis not in a.axes}
    if not inner or not (rows or columns):
        axes = tuple(common_sizes([a, b]))
        return _combined(g, Named(arranged(g, a, axes) * arranged(g, b, axes), axes), "add", summed)

    def matrices(x: Named, height: Sizes, width: Sizes) -> Value:
        shape = (*batch.values(), dims.product(height.values()), dims.product(width.values()))
        return g.reshape(arranged(g, x, batch | height | width), shape)

    product = g.matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    sizes = batch | rows | columns
    return Named(g.reshape(product, list(sizes.values())), tuple(sizes))
