"""Tree ensembles: the older regressor and classifier, and the one operator that replaces both."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.attribute_groups import grouping
from graphkiln.frontends.onnx.operators.ml import ml_importer
from graphkiln.frontends.onnx.operators.ml.forests import MEMBER, Branches, Votes, plant, require_indices
from graphkiln.frontends.onnx.operators.ml.scores import (
    Transform,
    as_rows,
    best_label,
    both_classes,
    class_labels,
    transformed,
)
from graphkiln.ir import Array, DType, Value
from graphkiln.ops import Builder, TreeEnsemble
from graphkiln.ops.reductions import identity_of

Aggregate: TypeAlias = Literal["AVERAGE", "SUM", "MIN", "MAX"]

_MODES = {f"BRANCH_{name}": code for code, name in enumerate(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])}
_LEAF = -1
_COMBINERS: dict[Aggregate, Literal["add", "max", "min"]] = {"MIN": "min", "MAX": "max"}


def _evaluate(g: Builder, x: Value, branches: Branches, votes: Votes, aggregate: Aggregate) -> Value:
    x = as_rows(g, x, DType.FLOAT64 if x.dtype is DType.FLOAT64 else DType.FLOAT32)
    combine = _COMBINERS.get(aggregate, "add")
    forest = plant(branches, votes, combine)
    needed, given = int(forest.features.max(initial=-1)) + 1, x.shape[1]
    g.require(needed, "<=", given, "the trees read {} features, but the input has {}", needed, given)
    scores = g.emit(TreeEnsemble(forest, combine), x)
    if combine != "add":
        return g.where(g.apply("eq", scores, identity_of(combine, x.dtype)), 0, scores)
    return scores / max(len(forest.roots), 1) if aggregate == "AVERAGE" else scores


def _columns(what: str, *lists: Any) -> list[Array]:
    arrays = [np.ravel(elements) if len(elements) else np.zeros(0, np.int64) for elements in lists]
    if len(set(map(len, arrays))) > 1:
        raise ModelError(f"the attributes of its {what} differ in length: {[len(array) for array in arrays]}")
    return arrays


@ml_importer("TreeEnsemble", since=5)
def tree_ensemble(
    g: Builder,
    x: Value,
    *,
    tree_roots: Sequence[int],
    nodes_modes: Array,
    nodes_featureids: Sequence[int],
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    nodes_missing_value_tracks_true: Sequence[int] = (),
    membership_values: Array | None = None,
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    n_targets: int | None = None,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Value:
    tracks_true = nodes_missing_value_tracks_true or [0] * len(nodes_modes)
    tests = nodes_modes, nodes_featureids, nodes_splits, tracks_true
    links = nodes_truenodeids, nodes_falsenodeids, nodes_trueleafs, nodes_falseleafs
    modes, features, splits, nan_is_true, *sides = _columns("nodes", *tests, *links)
    targets, weights = _columns("leaves", leaf_targetids, leaf_weights)
    roots, ids, is_leaf = np.array(tree_roots, np.int64), np.stack(sides[:2], 1), np.stack(sides[2:], 1) != 0
    require_indices(np.append(roots, ids[~is_leaf]), len(modes), "the index of a node")
    require_indices(ids[is_leaf], len(weights), "the index of a leaf")
    members = _member_sets(membership_values, int(np.count_nonzero(modes == MEMBER)))
    branches = Branches(
        roots, modes, features, splits, members, nan_is_true != 0, np.where(is_leaf, ~ids, ids)
    )
    count = int(targets.max(initial=0)) + 1 if n_targets is None else n_targets
    votes = Votes(np.arange(len(weights)), targets, weights, len(weights), count)
    scores = _evaluate(g, x, branches, votes, typing.get_args(Aggregate)[aggregate_function])
    return g.cast(transformed(g, scores, typing.get_args(Transform)[post_transform]), x.dtype)


def _member_sets(values: Array | None, count: int) -> list[Array]:
    """A NaN ends each set, though the last one may lack it."""
    values = np.zeros(0) if values is None else values.ravel().astype(np.float64)
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = sets if sets[-1].size else sets[:-1]
    if len(sets) != count:
        raise ModelError(f"it has {count} membership tests, but {len(sets)} sets of members")
    return sets


@dataclass(frozen=True, kw_only=True)
class NumberedNodes:
    """The older operators list branches and leaves together, each named by a tree's id and its own."""

    nodes_treeids: Sequence[int]
    nodes_nodeids: Sequence[int]
    nodes_modes: Sequence[str]
    nodes_featureids: Sequence[int]
    nodes_values: Sequence[float] = ()
    nodes_values_as_tensor: Array | None = None
    nodes_truenodeids: Sequence[int]
    nodes_falsenodeids: Sequence[int]
    nodes_missing_value_tracks_true: Sequence[int] = ()
    base_values: Sequence[float] = ()
    base_values_as_tensor: Array | None = None

    @property
    def bases(self) -> Array:
        return _either(self.base_values, self.base_values_as_tensor)

    def read(self, vote_columns: Sequence[Any], target_count: int) -> tuple[Branches, Votes]:
        """`vote_columns` are the votes' tree ids, node ids, targets and weights."""
        if unknown := set(self.nodes_modes) - {*_MODES, "LEAF"}:
            raise ModelError(f"unknown node mode {min(unknown)!r}")
        tracks_true = self.nodes_missing_value_tracks_true
        trees, ids, modes, features, splits, nan_is_true, *sides = _columns(
            "nodes",
            self.nodes_treeids,
            self.nodes_nodeids,
            [_MODES.get(mode, _LEAF) for mode in self.nodes_modes],
            self.nodes_featureids,
            _either(self.nodes_values, self.nodes_values_as_tensor),
            [*tracks_true, *[0] * (len(self.nodes_modes) - len(tracks_true))],
            self.nodes_truenodeids,
            self.nodes_falsenodeids,
        )
        is_branch = modes != _LEAF
        links = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
        by_name = dict(zip(zip(trees.tolist(), ids.tolist(), strict=True), links.tolist(), strict=True))
        if len(by_name) < len(links):
            raise ModelError("two nodes of one tree have the same id")

        def linked(tree_ids: Array, node_ids: Array) -> Array:
            names = zip(tree_ids.tolist(), node_ids.tolist(), strict=True)
            try:
                return np.array([by_name[name] for name in names], np.int64)
            except KeyError as error:
                raise ModelError("tree {} has no node {}".format(*error.args[0])) from None

        children = np.stack([linked(trees[is_branch], side[is_branch]) for side in sides], 1)
        roots = _roots(trees, links, children)
        columns = (column[is_branch] for column in (modes, features, splits, nan_is_true != 0))
        modes, features, splits, nan_is_true = columns
        vote_trees, vote_ids, targets, weights = _columns("leaves", *vote_columns)
        voters = linked(vote_trees, vote_ids)
        by_leaf = voters < 0  # some exporters also give weights to branches
        leaf_count = int(np.sum(~is_branch))
        votes = Votes(~voters[by_leaf], targets[by_leaf], weights[by_leaf], leaf_count, target_count)
        return Branches(roots, modes, features, splits, [], nan_is_true, children), votes


def _roots(trees: Array, links: Array, children: Array) -> Array:
    """Each tree's first branch that is no other's child, or its leaf if it has no branch."""
    is_free = ~np.isin(links, children) & ((links >= 0) | ~np.isin(trees, trees[links >= 0]))
    rooted, first = np.unique(trees[is_free], return_index=True)
    if len(rooted) < len(np.unique(trees)):
        raise ModelError("the branches of a tree form a cycle")
    return links[is_free][np.sort(first)]


def _either(floats: Sequence[float], tensor: Array | None) -> Array:
    return np.ravel(floats if tensor is None else tensor).astype(np.float64)


def _with_bases(scores: Value, bases: Array) -> Value:
    if len(bases) not in (0, 1, scores.shape[1]):
        raise ModelError(f"it has {len(bases)} base values for {scores.shape[1]} targets")
    return scores + bases if len(bases) else scores


def _without_repeats(votes: Votes) -> Votes:
    """To give a classifier's leaf, skl2onnx has it vote for its own number, once for each class."""
    if np.bincount(votes.leaves).max(initial=0) < 2:
        return votes
    _, kept = np.unique(np.stack([votes.leaves, votes.targets, votes.weights]), axis=1, return_index=True)
    return replace(votes, leaves=votes.leaves[kept], targets=votes.targets[kept], weights=votes.weights[kept])


@ml_importer("TreeEnsembleRegressor")
@grouping("nodes", NumberedNodes)
def tree_ensemble_regressor(
    g: Builder,
    x: Value,
    *,
    nodes: NumberedNodes,
    target_treeids: Sequence[int],
    target_nodeids: Sequence[int],
    target_ids: Sequence[int],
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Array | None = None,
    n_targets: int | None = None,
    aggregate_function: Aggregate = "SUM",
    post_transform: Transform = "NONE",
) -> Value:
    columns = target_treeids, target_nodeids, target_ids, _either(target_weights, target_weights_as_tensor)
    count = max(target_ids, default=0) + 1 if n_targets is None else n_targets
    branches, votes = nodes.read(columns, count)
    votes = _without_repeats(votes) if count == 1 else votes
    scores = _with_bases(_evaluate(g, x, branches, votes, aggregate_function), nodes.bases)
    return g.cast(transformed(g, scores, post_transform), DType.FLOAT32)


@ml_importer("TreeEnsembleClassifier")
@grouping("nodes", NumberedNodes)
def tree_ensemble_classifier(
    g: Builder,
    x: Value,
    *,
    nodes: NumberedNodes,
    class_treeids: Sequence[int],
    class_nodeids: Sequence[int],
    class_ids: Sequence[int],
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    """Of two classes, exporters score only the second, by a probability or a margin, and give it the id 0."""
    labels = class_labels(classlabels_int64s, classlabels_strings)
    weights, bases = _either(class_weights, class_weights_as_tensor), nodes.bases
    is_binary = len(labels) == 2 and set(class_ids) == {0}
    trees = nodes.read((class_treeids, class_nodeids, class_ids, weights), 1 if is_binary else len(labels))
    scores = _with_bases(_evaluate(g, x, *trees, "SUM"), bases[:1] if is_binary else bases)
    if is_binary:
        is_probability = post_transform != "LOGISTIC" and not (weights < 0).any()
        scores = both_classes(g, scores, is_probability=is_probability)
    return best_label(g, scores, labels), g.cast(transformed(g, scores, post_transform), DType.FLOAT32)
