"""Makes one trace serve an open axis both at a size of 1 and at larger ones.

torch's operators ask whether a size is 1 to choose a layout, and the trace then holds only for the example's
side of that question. The module's own Python may ask too, and really differ. To tell which, it is traced on
each side. If the graphs agree, the trace for the larger sizes is kept, without those conditions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import combinations
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.exported_program import _convert_guards_to_code, _get_shape_env

from graphkiln.errors import ModelError
from graphkiln.frontends.pytorch.weights import digest

Place = tuple[str, int]  # an input and its axis
Sizes = Mapping[Place, int]
Symbols = Mapping[Place, Any]
Tracer = Callable[[Sizes], tuple[ExportedProgram, Symbols]]  # it changes these sizes of the example

_MOST_AXES = 3  # each doubles the number of traces
_SYMBOLIC = torch.SymInt | torch.SymBool | torch.SymFloat


def traced_for_any_size(trace: Tracer, labels: Mapping[Place, str], example: Sizes) -> ExportedProgram:
    """Axes with one label change together."""

    @cache
    def trace_once(sizes: frozenset[tuple[Place, int]]) -> tuple[ExportedProgram, Symbols]:
        return trace(dict(sizes))

    def trace_with(sizes: Sizes) -> tuple[ExportedProgram, Symbols]:
        return trace_once(frozenset(sizes.items() - example.items()))

    first, symbols = trace_with({})
    for groups in _choices(_groups(first, symbols, labels)[:_MOST_AXES]):
        with suppress(ModelError):  # the module takes only the example's side
            if general := _for_both_sides(trace_with, groups, example):
                return general
    return first


def _for_both_sides(trace: Tracer, groups: Sequence[set[Place]], example: Sizes) -> ExportedProgram | None:
    larger = {x: max(example[x], 2) for group in groups for x in group}
    general, symbols = trace(larger)
    free = {symbols[x] for x in larger}
    if not all(x.is_symbol for x in free):
        return None
    for choice in _choices(groups):
        ones = {x: 1 for group in choice for x in group}
        special, own_symbols = trace(larger | ones)
        values = {known[x]: sympy.S.One for known in (symbols, own_symbols) for x in ones}
        if not _covers(general, special, values, free):
            return None
    _get_shape_env(general.graph_module).guards[:] = _lasting_guards(general, free)
    general._guards_code = _convert_guards_to_code(general.graph_module)
    return general


def _choices(groups: Sequence[set[Place]]) -> Iterator[Sequence[set[Place]]]:
    """Each way to take at least one, the fullest first."""
    return (choice for count in range(len(groups), 0, -1) for choice in combinations(groups, count))


def _groups(program: ExportedProgram, symbols: Symbols, labels: Mapping[Place, str]) -> list[set[Place]]:
    """The axes of which the trace asked whether they are 1."""
    groups: list[set[Place]] = []
    for symbol in {x for _, guard in _guards(program) if _asks_for_one(guard) for x in guard.free_symbols}:
        names = {labels[place] for place, x in symbols.items() if x == symbol}
        if group := {place for place, label in labels.items() if label in names}:
            groups = [x for x in groups if not x & group] + [group.union(*(x for x in groups if x & group))]
    return sorted(groups, key=min)


def _guards(program: ExportedProgram) -> list[tuple[Any, Any]]:
    """torch's record of each condition, and its formula in the symbols that are left."""
    known = _get_shape_env(program.graph_module)
    return [(x, known.replace(x.expr)) for x in known.guards] if known else []


def _when_larger(guard: Any, symbols: set[Any]) -> Any:
    return guard.xreplace({x: 2 + sympy.Symbol(x.name, integer=True, nonnegative=True) for x in symbols})


def _asks_for_one(guard: Any) -> bool:
    at_one = guard.xreplace(dict.fromkeys(guard.free_symbols, sympy.S.One))
    return {at_one, _when_larger(guard, guard.free_symbols)} == {sympy.true, sympy.false}


def _lasting_guards(program: ExportedProgram, free: set[Any]) -> list[Any]:
    return [x for x, guard in _guards(program) if not (_asks_for_one(guard) and guard.free_symbols <= free)]


def _covers(general: ExportedProgram, special: ExportedProgram, ones: dict[Any, Any], free: set[Any]) -> bool:
    """Whether `general` does what `special` does, wherever its own conditions hold."""
    never_one = {
        x for _, guard in _guards(general) for x in guard.free_symbols if guard.subs(x, 1) is sympy.false
    }
    larger = (free | never_one) - ones.keys()
    assumed, needed = (
        {_when_larger(guard.xreplace(ones), larger) for _, guard in _guards(x)} for x in (general, special)
    )
    return needed <= assumed | {sympy.true} and list(_steps(general, ones)) == list(_steps(special, ones))


def _steps(program: ExportedProgram, ones: dict[Any, Any]) -> Iterator[str]:
    """What it computes, apart from changes of layout and checks of sizes."""
    yield from (digest(x) for x in program.constants.values() if isinstance(x, torch.Tensor))
    for module in (x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule)):
        meanings: dict[torch.fx.Node, Any] = {}
        count = 0
        for node in module.graph.nodes:
            if isinstance(value := node.meta.get("val"), _SYMBOLIC):
                meanings[node] = value.node.expr.xreplace(ones)
            elif node.target is torch.ops.aten.contiguous.default:
                meanings[node] = meanings[node.args[0]]
            elif node.target is not torch.ops.aten._assert_scalar.default:
                meanings[node] = f"%{(count := count + 1)}"
                operands = torch.fx.map_arg((node.args, node.kwargs), meanings.__getitem__)
                yield f"{node.target} {operands}"
