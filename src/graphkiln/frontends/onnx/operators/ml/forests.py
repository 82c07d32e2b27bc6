"""Checks the branches and votes that any tree operator lists, and puts them in the IR's one form."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, DType
from graphkiln.ops import FUNCTIONS, Forest
from graphkiln.ops.reductions import identity_of

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)
MAX_VOTES = 2**28


@dataclass(frozen=True)
class Branches:
    """A link is a branch's index, or `~index` for a leaf."""

    roots: Array
    modes: Array
    features: Array
    splits: Array
    members: list[Array]  # for each branch whose mode is MEMBER
    nan_is_true: Array
    links: Array  # [branches, 2]: for true and for false


@dataclass(frozen=True)
class Votes:
    """Each is a leaf's weight for a target."""

    leaves: Array
    targets: Array
    weights: Array
    leaf_count: int
    target_count: int


def require_indices(indices: Array, count: int, what: str) -> None:
    if (outside := indices[(indices < 0) | (indices >= count)]).size:
        raise ModelError(f"{what} is {outside[0]}, but must be from 0 to {count - 1}")


def plant(branches: Branches, votes: Votes, combine: Literal["add", "max", "min"]) -> Forest:
    require_indices(branches.modes, MEMBER + 1, "a branch's mode")
    require_indices(branches.features, 2**31, "a branch's feature")
    weights, first_targets = _leaf_table(votes, combine)
    modes, splits = branches.modes, branches.splits.astype(np.float64)
    nan_is_true = branches.nan_is_true | (modes == NEQ)  # NaN differs from everything
    thresholds, is_negated = _as_upper_bounds(modes, splits)
    sets = {branch: {splits[branch]} for branch in np.flatnonzero(np.isin(modes, [EQ, NEQ])).tolist()}
    sets |= zip(np.flatnonzero(modes == MEMBER).tolist(), map(set, branches.members), strict=True)
    children = np.where(is_negated[:, None], branches.links[:, ::-1], branches.links)
    nan_passes, roots = nan_is_true != is_negated, branches.roots

    order = _parents_first(children, roots)
    if sets:
        tests = zip(branches.features.tolist(), thresholds.tolist(), nan_passes.tolist(), strict=True)
        leaves = zip(first_targets.tolist(), map(bytes, weights), strict=True)
        children, nan_passes = _join_sets(order, children, list(tests), sets, leaves)
        order = _parents_first(children, roots)
    position = np.full(len(modes) + 1, -1)
    position[order] = np.arange(len(order))
    roots, children = (
        np.where(links < 0, links, position[np.maximum(links, -1)]) for links in (roots, children[order])
    )
    kept_sets = {
        int(position[branch]): np.array(sorted(x for x in members if x == x), np.float64)
        for branch, members in sets.items()
        if position[branch] >= 0
    }
    columns = branches.features[order], thresholds[order], kept_sets, nan_passes[order]
    return Forest(roots, *columns, children, weights, first_targets, votes.target_count)


def _as_upper_bounds(modes: Array, splits: Array) -> tuple[Array, Array]:
    """Each comparison as `x <= threshold`, and whether the branch asks for the opposite of its new test."""
    excludes_split = np.isin(modes, [LT, GTE])
    thresholds = np.where(excludes_split, np.nextafter(splits, -np.inf), splits)
    # No number is below -inf or compares with NaN, so all pass one way: as all pass `<= inf`.
    is_trivial = (modes <= GT) & (np.isnan(splits) | (excludes_split & (splits == -np.inf)))
    thresholds[is_trivial | (modes > GT)] = np.inf
    return thresholds, np.where(is_trivial, np.isnan(splits) | (modes == LT), np.isin(modes, [GTE, GT, NEQ]))


def _leaf_table(votes: Votes, combine: Literal["add", "max", "min"]) -> tuple[Array, Array]:
    """A row of votes for each leaf, as wide as the widest leaf needs, and each row's first target."""
    if not 0 < votes.target_count <= MAX_VOTES:
        raise ModelError(f"the number of targets is {votes.target_count}, but must be from 1 to {MAX_VOTES}")
    require_indices(votes.targets, votes.target_count, "a leaf's target")
    first = np.full(votes.leaf_count, votes.target_count)
    np.minimum.at(first, votes.leaves, votes.targets)
    width = int((votes.targets - first[votes.leaves]).max(initial=0)) + 1
    if votes.leaf_count * width > MAX_VOTES:
        raise ModelError(
            f"{votes.leaf_count} leaves of {width} targets are over the limit of {MAX_VOTES} votes"
        )
    first = np.minimum(first, votes.target_count - width)
    table = np.full((votes.leaf_count, width), identity_of(combine, DType.FLOAT64), np.float64)
    ufunc: Any = FUNCTIONS[combine].compute
    ufunc.at(table, (votes.leaves, votes.targets - first[votes.leaves]), votes.weights)
    return table, first


def _parents_first(children: Array, roots: Array) -> list[int]:
    """The branches that the roots lead to, each tree's together."""
    links, finished, order = children.tolist(), {}, []
    pending = [(root, False) for root in roots.tolist() if root >= 0]
    while pending:
        branch, is_leaving = pending.pop()
        if is_leaving:
            finished[branch] = True
            order.append(branch)
        elif branch not in finished:
            finished[branch] = False
            pending.append((branch, True))
            pending += [(child, False) for child in links[branch] if child >= 0]
        elif not finished[branch]:
            raise ModelError("the branches of a tree form a cycle")
    return order[::-1]


def _join_sets(
    order: list[int],
    children: Array,
    tests: list[tuple[int, float, bool]],
    sets: dict[int, set[float]],
    leaves: Iterable[object],
) -> tuple[Array, Array]:
    """Turn `x == a`, else `x == b`, with the same subtree for both, into `x in {a, b}`. Updates `sets`.

    That is how exporters write a split on categories, with a copy of the subtree for each one.
    """
    links, nan_passes = children.tolist(), [passes for _, _, passes in tests]
    numbers: dict[object, int] = {}
    kinds = {~index: numbers.setdefault(leaf, len(numbers)) for index, leaf in enumerate(leaves)}
    for branch in reversed(order):  # equal subtrees get equal numbers
        key = tests[branch], branch in sets and frozenset(sets[branch]), *(kinds[c] for c in links[branch])
        kinds[branch] = numbers.setdefault(key, len(numbers))
    absorbed = set()
    for branch in order:
        while branch in sets and branch not in absorbed:
            passed, rest = links[branch]
            if rest not in sets or rest in absorbed or tests[rest][0] != tests[branch][0]:
                break
            if kinds[links[rest][0]] != kinds[passed]:
                break
            sets[branch] |= sets[rest]
            nan_passes[branch] |= nan_passes[rest]
            links[branch][1] = links[rest][1]
            absorbed.add(rest)
    return np.array(links), np.array(nan_passes)
