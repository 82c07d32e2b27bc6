"""Packs a forest so that every step down a tree is the same few instructions, with no branch.

A row is first turned into columns of unsigned words, and every test is `column & mask <= limit`. A numeric
column holds a key that sorts as the feature does, with NaN at the end that its tests want. A column of
categories has a bit for each of some values of its feature, set if the feature has that value.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, DType
from graphkiln.ops import TreeEnsemble
from graphkiln.ops.reductions import identity_of

GROUP = 10  # trees that are walked side by side, to overlap their loads


class Field(IntEnum):
    """The words of a node. A leaf is its own child, so a tree that ends early just waits for the others."""

    COLUMN = 0
    MASK = auto()
    LIMIT = auto()
    AT_MOST = auto()  # the next node, as an offset in words
    ABOVE = auto()
    WEIGHTS = auto()  # of a leaf only


FIRST_TARGET = Field.MASK  # of a leaf


@dataclass(frozen=True)
class TreeTables:
    nodes: Array  # all branches, and then all leaves
    first_leaf: int
    groups: Array  # [groups, GROUP + 1]: the roots, and then the greatest height
    numeric: Array  # [columns, 2]: the feature, and the key that NaN gets
    categorical: Array  # [columns, 1 + bits]: the feature, and then the key for each bit


def word_type(dtype: DType) -> DType:
    return DType.UINT64 if dtype is DType.FLOAT64 else DType.UINT32


def sort_keys(numbers: Array) -> Array:
    """Unsigned integers in the order of some floats. -0 has the key of 0, and NaN has the largest."""
    word = word_type(DType.of(numbers.dtype))
    bits, sign = (numbers + 0).view(word.numpy), 1 << (word.bits - 1)
    return np.where(np.isnan(numbers), word.extremes[1], np.where(bits >= sign, ~bits, bits | sign))


def pack_trees(op: TreeEnsemble, dtype: DType) -> TreeTables:
    forest, word = op.forest, word_type(dtype)
    full, count = word.extremes[1], len(forest.features)
    with np.errstate(over="ignore"):
        limits = forest.thresholds.astype(dtype.numpy)
        weights = np.pad(forest.weights, [(0, 1), (0, 0)], constant_values=identity_of(op.combine, dtype))
        weights = weights.astype(dtype.numpy)
    limits = np.where(limits > forest.thresholds, np.nextafter(limits, -np.inf), limits)
    is_numeric = ~np.isin(np.arange(count), list(forest.sets))
    kinds, columns = np.unique((forest.features * 2 + forest.nan_passes)[is_numeric], return_inverse=True)
    numeric = np.stack([(kinds // 2).astype(word.numpy), (1 - kinds % 2).astype(word.numpy) * full], 1)

    tests = np.zeros((count, 3), word.numpy)
    tests[is_numeric, Field.COLUMN] = columns
    tests[:, Field.MASK], tests[:, Field.LIMIT] = full, sort_keys(limits)
    links, heights = forest.children.tolist(), [0] * count
    categorical, chains = _category_tests(op, dtype, len(numeric))
    for branch in reversed(range(count)):
        below = max(heights[child] if child >= 0 else 0 for child in links[branch])
        heights[branch] = below + (len(chains[branch]) if branch in chains else 1)
    extra = []
    for branch, (first, *others) in chains.items():
        member, rest = links[branch]
        for test in others:
            extra.append(test)
            links.append([rest, member])
            rest = len(links) - 1
        tests[branch], links[branch] = first, [rest, member]

    first_leaf, leaf_words = len(links) * Field.WEIGHTS, Field.WEIGHTS + weights.shape[1]
    if first_leaf + len(weights) * leaf_words > full:
        raise ModelError(f"the trees are over the limit of {full} words")

    def offsets(targets: Array) -> Array:
        return np.where(targets < 0, first_leaf + ~targets * leaf_words, targets * Field.WEIGHTS).astype(
            word.numpy
        )

    tests = np.vstack([tests, np.array(extra, word.numpy).reshape(-1, 3)])
    branches = np.hstack([tests, offsets(np.array(links, np.int64).reshape(-1, 2))])
    leaves = np.hstack([np.zeros((len(weights), Field.WEIGHTS), word.numpy), weights.view(word.numpy)])
    leaves[:-1, FIRST_TARGET] = forest.first_targets
    leaves[:, Field.AT_MOST] = leaves[:, Field.ABOVE] = offsets(~np.arange(len(leaves)))

    # Trees of a height go together. The last leaf, which changes nothing, fills the last group.
    fillers = [~(len(leaves) - 1)] * (-len(forest.roots) % GROUP)
    trees = sorted((heights[root] if root >= 0 else 0, root) for root in [*forest.roots.tolist(), *fillers])
    grouped = np.array(trees, np.int64).reshape(-1, GROUP, 2)
    groups = np.hstack([offsets(grouped[:, :, 1]), grouped[:, -1:, 0].astype(word.numpy)])
    return TreeTables(np.append(branches, leaves), first_leaf, groups, numeric, categorical)


def _category_tests(
    op: TreeEnsemble, dtype: DType, first_column: int
) -> tuple[Array, dict[int, list[tuple[int, int, int]]]]:
    """The columns of categories, and for each set a test for each column that holds some of its members."""
    forest, word = op.forest, word_type(dtype)
    places: dict[tuple[int, int], tuple[int, int]] = {}
    columns: list[list[int]] = []
    latest: dict[int, int] = {}  # each feature's newest column
    chains = {}
    for branch, members in forest.sets.items():
        feature, masks = int(forest.features[branch]), defaultdict[int, int](int)
        with np.errstate(over="ignore"):
            rounded = members.astype(dtype.numpy)
        keys = sort_keys(rounded[rounded == members]).tolist()
        for key in [*keys, word.extremes[1]] if forest.nan_passes[branch] else keys:
            if (feature, key) not in places:
                if feature not in latest or len(columns[latest[feature]]) > word.bits:
                    latest[feature] = len(columns)
                    columns.append([feature])
                places[feature, key] = latest[feature], len(columns[latest[feature]]) - 1
                columns[latest[feature]].append(key)
            column, bit = places[feature, key]
            masks[first_column + column] |= 1 << bit
        chains[branch] = [(column, mask, 0) for column, mask in masks.items()] or [(0, 0, 0)]
    padded = [column + [0] * (1 + word.bits - len(column)) for column in columns]  # no float has the key 0
    return np.array(padded, word.numpy).reshape(-1, 1 + word.bits), chains
