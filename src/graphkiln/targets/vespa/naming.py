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

from graphkiln.targets.vespa.terms import Dimension, Term, Use

_LARGE_CONSTANT = 4096  # cells; a smaller one is stored again under other names, rather than cause a rename
_MAX_SEARCH = 256  # an order that takes more steps to prove free of cycles is dropped
_PINS = -1


def solve(terms: Sequence[Term]) -> dict[Dimension, str]:
    """`terms` are in the order of `in_order`, which alone breaks ties."""
    uses = [(term, use) for term in terms for use in term.uses if use.mapping]
    large = [use for _, use in uses if use.term.data is not None and use.term.size >= _LARGE_CONSTANT]
    small = [use for _, use in uses if use.term.data is not None and use.term.size < _LARGE_CONSTANT]
    computed = [use for _, use in uses if use.term.data is None]
    by_size = sorted(computed, key=lambda use: -use.term.size)
    attempts = []
    for sequence in sorted(by_size, key=_touches_pins), by_size, computed, computed[::-1]:
        classes = _Classes(terms)
        failed = [use for use in (*large, *sequence, *small) if not classes.tie(use.mapping or {})]
        renamed = [use.term.size for use in failed if use.term.data is None]
        attempts.append(((len(renamed), sum(renamed)), classes))
    classes = min(attempts, key=lambda attempt: attempt[0])[1]
    names = _names(classes, _granted_orders(classes, terms))
    return {each: names[classes.find(each)] for term in terms for each in (*term.dimensions, *term.inner)}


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
        pending += (found := [each for each in edges[pending.pop(0)] if each not in seen])
        seen.update(found)
    return bool(pending)


def _names(classes: _Classes, earlier: Mapping[Dimension, Sequence[Dimension]]) -> dict[Dimension, str]:
    """The pinned names cut the alphabet into gaps. Each other set gets a gap, and a number within it."""
    pins = sorted(classes.pins)
    order = list(graphlib.TopologicalSorter(earlier).static_order())
    places = {classes.find(classes.pins[name]): (gap, -1) for gap, name in enumerate(pins, 1)}
    names = {root: pins[gap - 1] for root, (gap, _) in places.items()}
    before_a_pin = set(places)
    for root in reversed(order):
        if root in before_a_pin:
            before_a_pin.update(earlier[root])
    taken: dict[int, set[tuple[int, int]]] = defaultdict(set)
    for root in (root for root in order if root not in names):
        lowest = (0 if root in before_a_pin else len(pins), -1)
        gap, number = max([lowest, *(places[each] for each in earlier[root])])
        used = set().union(*(taken[term] for term in classes.terms[root]))
        places[root] = next((gap, n) for n in itertools.count(number + 1) if (gap, n) not in used)
        for term in classes.terms[root]:
            taken[term].add(places[root])
    width = len(str(max((number for _, number in places.values()), default=0)))
    stems = ["c" if min(pins, default="d") >= "d" else "A", *(f"{name}_" for name in pins)]
    if max(pins, default="d") < "e":
        stems[-1] = "e"
    for root, (gap, number) in places.items():
        name = f"{stems[gap]}{number:0{width}}"
        while name in pins:
            name += "_"
        names.setdefault(root, name)
    return names
