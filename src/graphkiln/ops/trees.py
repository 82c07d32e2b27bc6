"""Ensembles of decision trees."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import Array, DType, Op, TensorType
from graphkiln.ops.functions import FUNCTIONS
from graphkiln.ops.reductions import identity_of


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees as flat arrays. A link is a branch's index, or `~index` for a leaf. Subtrees may be shared.

    A branch tests one feature: `x in sets[branch]` if it has a set, and otherwise `x <= threshold`.
    A NaN passes the test where `nan_passes` says so. Every branch comes before its children.
    """

    roots: Array  # a link for each tree
    features: Array
    thresholds: Array  # float64, and never NaN; the comparison is exact
    sets: Mapping[int, Array]  # float64, sorted
    nan_passes: Array
    children: Array  # [branches, 2]: the links for passing and for failing
    weights: Array  # [leaves, width]: each leaf's votes for `width` consecutive targets
    first_targets: Array  # the first of those, for each leaf
    targets: int

    def leaves_reached(self, x: Array, root: int) -> Array:
        links = np.full(len(x), root)
        while (rows := np.flatnonzero(links >= 0)).size:
            branches = links[rows]
            values = x[rows, self.features[branches]].astype(np.float64)
            passes = values <= self.thresholds[branches]
            for branch in self.sets.keys() & branches.tolist():
                passes[branches == branch] = np.isin(values[branches == branch], self.sets[branch])
            passes |= np.isnan(values) & self.nan_passes[branches]
            links[rows] = self.children[branches, np.where(passes, 0, 1)]
        return ~links

    def __repr__(self) -> str:
        return f"<{len(self.roots)} trees>"


@dataclass(frozen=True)
class TreeEnsemble(Op):
    """Maps `[rows, features]` to `[rows, targets]`, combining the votes of the leaves that each row reaches.

    A target that gets no vote is the identity of `combine`. The builder's caller checks that the features
    exist, where their number is known only to a run.
    """

    forest: Forest
    combine: Literal["add", "max", "min"]

    def infer(self, x: TensorType) -> TensorType:
        if x.rank != 2 or x.dtype not in (DType.FLOAT32, DType.FLOAT64):
            raise ModelError(f"trees read a matrix of float32 or float64, not {x}")
        return TensorType(x.dtype, (x.shape[0], self.forest.targets))

    def evaluate(self, x: Array) -> Array:
        forest = self.forest
        combine: Any = FUNCTIONS[self.combine].compute
        scores = np.full((len(x), forest.targets), identity_of(self.combine, DType.FLOAT64), np.float64)
        for root in forest.roots:
            leaves = forest.leaves_reached(x, root)
            targets = forest.first_targets[leaves, None] + np.arange(forest.weights.shape[1])
            voted = np.arange(len(x))[:, None], targets
            scores[voted] = combine(scores[voted], forest.weights[leaves])
        return scores
