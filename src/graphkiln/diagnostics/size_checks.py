"""Finds sizes for a model's open axes that pass the checks that its code makes before a run."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from graphkiln.ir import Module, Require, Symbol, dims

Sizes = dict[Symbol, int]

_NEAR = 4096  # every size up to this is tried, which covers pictures and contexts
_FAR = 1 << 24  # up to this, only the size at which a check's two sides cross: minutes of sound
_MOST_COMPARED = 256  # of the sizes that pass one check; enough to hold a multiple of any usual stride


def passing_sizes(module: Module, guess: Mapping[str, int], free: Sequence[str]) -> dict[str, int]:
    """`guess`, with the least change to the `free` axes that mends each check in turn. Earlier ones go first.

    A check that cannot be mended is left, since it may be in a branch that is not taken.
    """
    checks = [node.op for node in module.graph.walk() if isinstance(node.op, Require)]
    sizes = {x: guess[x.name] for check in checks for x in check.uses if x.name in guess and not x.late}
    checks = [check for check in dict.fromkeys(checks) if sizes.keys() >= _symbols(check)]
    movable = sorted((x for x in sizes if x.name in free), key=lambda x: free.index(x.name))
    for _ in movable:  # to mend one check may break another, so a size may have to pass along every axis
        before = sizes
        for check in checks:
            if not _passes(check, sizes) and (mended := _mended(check, checks, sizes, movable)):
                sizes = mended
        if sizes == before:
            break
    return {**guess, **{symbol.name: size for symbol, size in sizes.items()}}


def _mended(check: Require, checks: Sequence[Require], sizes: Sizes, movable: list[Symbol]) -> Sizes | None:
    """Of the changes that pass this check, the first that fails fewest of the others."""
    own = [x for x in movable if x in _symbols(check)]
    # Axes of one size move together if they can, so that a square picture stays square.
    groups = [tuple(y for y in among if sizes[y] == sizes[x]) for x in own for among in (own, [x], movable)]
    others = [other for other in checks if _passes(other, sizes)]
    best, fewest = None, len(others) + 1
    for group in dict.fromkeys(groups):
        passing = (changed for changed in _changes(check, sizes, group) if _passes(check, changed))
        for changed in islice(passing, _MOST_COMPARED):
            failures = (other for other in others if not _passes(other, changed))
            if (count := len([*islice(failures, fewest)])) < fewest:
                best, fewest = changed, count
            if not fewest:
                return best
    return best


def _changes(check: Require, sizes: Sizes, group: Sequence[Symbol]) -> Iterator[Sizes]:
    def resized(size: int) -> Sizes:
        return sizes | dict.fromkeys(group, size)

    def has_crossed(size: int) -> bool:
        return _gap(check, resized(size)) * _gap(check, sizes) <= 0

    yield from map(resized, sorted(range(1, _NEAR), key=lambda size: abs(size - sizes[group[0]])))
    yield resized(bisect_left(range(_FAR), True, _NEAR, key=has_crossed))


def _symbols(check: Require) -> frozenset[Symbol]:
    return dims.symbols_of(check.a) | dims.symbols_of(check.b)


def _gap(check: Require, sizes: Sizes) -> int:
    gap = dims.substitute(check.b, sizes) - dims.substitute(check.a, sizes)
    assert isinstance(gap, int)
    return gap


def _passes(check: Require, sizes: Sizes) -> bool:
    return _gap(check, sizes) == 0 if check.relation == "==" else _gap(check, sizes) >= 0
