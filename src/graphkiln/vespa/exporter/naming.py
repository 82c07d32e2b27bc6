"""Chooses the names of dimensions.

The constraints come from the terms:

- Hard: a term's own dimensions all differ, and a pinned dimension has its name.
- Soft, at the price of a `rename`: each dimension of an operand equals the one that it maps to.
- Soft, at the price of a strided loop: one dimension sorts before another.

Every operand may be renamed, so there is always a solution. Equalities are granted greedily, an operand at a
time, as a register allocator coalesces moves; then the orders that form no cycle, the weightiest first.
"""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from graphkiln.vespa.exporter.terms import Dimension, Term, Use

_LARGE_CONSTANT = 4096  # cells; a smaller one is stored again under other names, rather than cause a rename
_MAX_SEARCH = 256  # an order that takes more steps to prove free of cycles is dropped
_PINS = -1  # stands for a term that has every pinned dimension, so that no two are tied
_AT_PIN = -1  # the number of the pinned name that starts a gap

_Place: TypeAlias = tuple[int, int]  # a gap between pinned names, and a number in it


def solve(terms: Sequence[Term]) -> dict[Dimension, str]:
    """`terms` are in the order of `in_order`, which alone breaks ties."""
    uses = [(term, use) for term in terms for use in term.uses if use.mapping]
    large = [use for _, use in uses if use.term.data is not None and use.term.size >= _LARGE_CONSTANT]
    small = [use for _, use in uses if use.term.data is not None and use.term.size < _LARGE_CONSTANT]
    computed = [use for _, use in uses if use.term.data is None]
    by_size = sorted(computed, key=lambda use: -use.term.size)
    # A greedy result depends on the order, so several are tried.
    orders = sorted(by_size, key=_touches_pins), by_size, computed, computed[::-1]
    attempts = (_tied(terms, [*large, *order, *small]) for order in orders)
    _, classes = min(attempts, key=lambda attempt: attempt[0])
    names = _names(_places(classes, _granted_orders(classes, terms)), sorted(classes.pins))
    return {each: names[classes.find(each)] for term in terms for each in (*term.dimensions, *term.inner)}


def _tied(terms: Sequence[Term], uses: Iterable[Use]) -> tuple[tuple[int, int], _Classes]:
    """Grants what it can, in this order. The cost is the number of renames left, and then their cells."""
    classes = _Classes(terms)
    failed = [use for use in uses if not classes.tie(use.mapping or {})]
    renamed = [use.term.size for use in failed if use.term.data is None]
    return (len(renamed), sum(renamed)), classes


def _touches_pins(use: Use) -> bool:
    return any(old.pinned or new.pinned for old, new in (use.mapping or {}).items())


class _Classes:
    """Sets of dimensions that share a name. Two sets must differ if they have a term in common."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._parents: dict[Dimension, Dimension] = {}
        self.terms: dict[Dimension, set[int]] = {}  # by each set's representative
        self.pins: dict[str, Dimension] = {}
        for number, term in enumerate(terms):
            for dimension in (*term.dimensions, *term.inner):
                first = self.pins.setdefault(dimension.pinned, dimension) if dimension.pinned else dimension
                self._parents[dimension] = first
                self.terms.setdefault(first, {_PINS} if dimension.pinned else set()).add(number)

    def find(self, dimension: Dimension) -> Dimension:
        while (parent := self._parents[dimension]) is not dimension:
            self._parents[dimension] = dimension = self._parents[parent]
        return dimension

    def tie(self, pairs: Mapping[Dimension, Dimension]) -> bool:
        """Make every pair equal, or none if a hard constraint forbids it."""
        groups: dict[Dimension, list[Dimension]] = {}
        for pair in pairs.items():
            a, b = (groups.setdefault(root, [root]) for root in map(self.find, pair))
            if a is not b:
                if not all(self.terms[x].isdisjoint(self.terms[y]) for x, y in itertools.product(a, b)):
                    return False
                groups |= dict.fromkeys(a + b, a + b)
        for root, group in groups.items():
            if root is group[0]:
                largest, *others = sorted(group, key=lambda each: -len(self.terms[each]))
                for other in others:
                    self._parents[other] = largest
                    self.terms[largest] |= self.terms.pop(other)
        return True


def _granted_orders(classes: _Classes, terms: Sequence[Term]) -> dict[Dimension, list[Dimension]]:
    """For each set, those that sort before it."""
    earlier: dict[Dimension, list[Dimension]] = {root: [] for root in classes.terms}
    has_later = set()
    pinned = [classes.find(classes.pins[name]) for name in sorted(classes.pins)]
    wishes: dict[tuple[Dimension, Dimension], int] = defaultdict(int)
    for first, second, weight in (order for term in terms for order in term.orders):
        wishes[classes.find(first), classes.find(second)] += weight
    for first, second in (*itertools.pairwise(pinned), *sorted(wishes, key=lambda pair: -wishes[pair])):
        if second not in has_later or not _may_reach(earlier, first, second):
            earlier[second].append(first)
            has_later.add(first)
    return earlier


def _may_reach(edges: Mapping[Dimension, Iterable[Dimension]], start: Dimension, goal: Dimension) -> bool:
    seen, pending = {start}, [start]
    while pending and goal not in seen and len(seen) < _MAX_SEARCH:
        found = [each for each in edges[pending.pop(0)] if each not in seen]
        pending += found
        seen.update(found)
    return bool(pending)


def _places(classes: _Classes, earlier: Mapping[Dimension, Sequence[Dimension]]) -> dict[Dimension, _Place]:
    """The pinned names cut the alphabet into gaps. Each other set gets a gap, and a number within it."""
    pins = sorted(classes.pins)
    order = list(graphlib.TopologicalSorter(earlier).static_order())
    places = {classes.find(classes.pins[name]): (gap, _AT_PIN) for gap, name in enumerate(pins, 1)}
    before_a_pin = set(places)
    for root in reversed(order):
        if root in before_a_pin:
            before_a_pin.update(earlier[root])
    taken: dict[int, set[_Place]] = defaultdict(set)  # in each term
    for root in [root for root in order if root not in places]:
        lowest = (0 if root in before_a_pin else len(pins), _AT_PIN)
        gap, number = max([lowest, *(places[each] for each in earlier[root])])
        used = set().union(*(taken[term] for term in classes.terms[root]))
        places[root] = next((gap, n) for n in itertools.count(number + 1) if (gap, n) not in used)
        for term in classes.terms[root]:
            taken[term].add(places[root])
    return places


def _names(places: Mapping[Dimension, _Place], pins: Sequence[str]) -> dict[Dimension, str]:
    """Names that sort as the places do. `pins` are in order."""
    width = len(str(max((number for _, number in places.values()), default=0)))
    stems = ["c" if min(pins, default="d") >= "d" else "A", *(f"{name}_" for name in pins)]
    if max(pins, default="d") < "e":
        stems[-1] = "e"
    names = {}
    for root, (gap, number) in places.items():
        name = f"{stems[gap]}{number:0{width}}"
        while name in pins:
            name += "_"
        names[root] = pins[gap - 1] if number == _AT_PIN else name
    return names
