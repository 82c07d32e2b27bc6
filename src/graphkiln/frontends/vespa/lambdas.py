"""The functions that take a lambda. Its body is lowered once, with the cells or blocks along hidden axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa import cellwise, functions
from graphkiln.frontends.vespa.language.steps import Steps, each
from graphkiln.frontends.vespa.language.syntax import (
    Call,
    Expression,
    Lambda,
    Literal,
    Operation,
    bare_name,
    ungrouped,
)
from graphkiln.frontends.vespa.language.types import SCALAR, Type, joined
from graphkiln.frontends.vespa.mapped import subsets
from graphkiln.frontends.vespa.mapped.joins import aligned, listed
from graphkiln.frontends.vespa.mapped.rows import as_hidden, as_rows
from graphkiln.frontends.vespa.named import Named, hide, reveal, stored
from graphkiln.frontends.vespa.scopes import Scope
from graphkiln.ops import Builder


@dataclass(frozen=True)
class Applied:
    """A lambda, and the means to lower it."""

    function: Lambda
    lower: Callable[[Expression, Scope], Steps[Named]]

    def to(self, arguments: Sequence[Named], part: Expression | None = None) -> Steps[Named]:
        """Its body, or a part of that."""
        scope = Scope(dict(zip(self.function.parameters, arguments, strict=True)), is_closed=True)
        return self.lower(part or self.function.body, scope)


def _cell_by_cell(g: Builder, applied: Applied, *operands: Named) -> Steps[Named]:
    if plain := _single_operation(applied.function):
        name, parts = plain
        return cellwise.apply(g, name, *(yield each(applied.to(operands, part) for part in parts)))
    type, tensors = joined(*(x.type for x in operands)), aligned(g, operands)
    axes, rows = hide(type), as_hidden(*tensors)
    cell = yield applied.to([x.relabelled(axes, SCALAR).relabelled(rows, SCALAR) for x in tensors])
    return as_rows(g, reveal(g, functions.require_scalar(cell, "a lambda's result"), axes, type), rows, type)


def _merge(g: Builder, applied: Applied, a: Named, b: Named) -> Steps[Named]:
    if a.type.all_dimensions != b.type.all_dimensions:
        raise ModelError(f"merge needs the same dimensions, not {a.type} and {b.type}")
    both = yield _cell_by_cell(g, applied, a, b)
    if not both.type.mapped:
        return both
    either = subsets.overlaid(g, b, Named(a.value, a.axes, both.type))
    return subsets.overlaid(g, either, both)


def _map_subspaces(g: Builder, applied: Applied, x: Named) -> Steps[Named]:
    rows = as_hidden(x)
    block = yield applied.to([x.relabelled(rows, Type.of(x.type.cell, x.type.dimensions))])
    if block.type.mapped:
        raise ModelError(
            f"the lambda of map_subspaces must give a dense tensor or a scalar, not {block.type}"
        )
    if not rows:
        return block
    cell = joined(x.type).cell if block.type == SCALAR else block.type.cell
    type = Type.of(cell, [*block.type.dimensions, *((name, None) for name in x.type.mapped)])
    return as_rows(g, Named(stored(g, block.value, cell), block.axes), rows, type)


def _filter_subspaces(g: Builder, applied: Applied, x: Named) -> Steps[Named]:
    if not x.type.mapped:
        raise ModelError(f"filter_subspaces needs a mapped dimension, and {x.type} has none")
    x, rows = listed(g, x)
    hidden = as_hidden(x)
    block = yield applied.to([x.relabelled(hidden, Type.of(x.type.cell, x.type.dimensions))])
    total = functions.reduce(g, block, "sum")
    flags = as_rows(g, Named(cellwise.truth(g, total.value), total.axes), hidden, SCALAR)
    return subsets.filtered(g, x, rows, flags)[0]


def _single_operation(function: Lambda) -> tuple[str, Sequence[Expression]] | None:
    """One operation on all the parameters, which Vespa too computes in the cells' own type."""
    match ungrouped(function.body):
        case Operation(operator=name, operands=parts) | Call(name=name, arguments=parts, output=""):
            table = {1: cellwise.UNARY, 2: cellwise.BINARY}.get(len(parts), {})
            read = {bare_name(part) for part in parts if not isinstance(part, Literal)}
            if name in table and read == set(function.parameters):
                return name, parts
    return None


LAMBDA_TAKERS: dict[str, Callable[..., Steps[Named]]] = {
    "filter_subspaces": _filter_subspaces,
    "join": _cell_by_cell,
    "map": _cell_by_cell,
    "map_subspaces": _map_subspaces,
    "merge": _merge,
}
