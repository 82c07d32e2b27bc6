"""Recognises sums of decision trees, so that a run follows one path through each and not all of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from graphkiln.frontends.vespa.language.printer import feature_name
from graphkiln.frontends.vespa.language.syntax import (
    Call,
    Expression,
    Literal,
    Operation,
    Slice,
    descendants,
    ungrouped,
)
from graphkiln.frontends.vespa.named import Named, common_sizes, spread
from graphkiln.ir import DType, dims
from graphkiln.ops import Builder
from graphkiln.ops.trees import Forest, TreeEnsemble

MIN_BRANCHES = 32  # fewer are quicker as selections, which vectorise

_MAX_FEATURE_NODES = 64  # each is printed, so conditions nested in conditions would take quadratic time


@dataclass(frozen=True)
class _Test:
    """`subject <= threshold` or `subject in members`, as in a `Forest`, or the opposite of that."""

    subject: Expression
    threshold: float = 0
    members: tuple[float, ...] | None = None
    is_negated: bool = False
    nan_passes: bool = False


class _Branch(NamedTuple):
    node: Expression
    test: _Test
    sides: list[Expression]  # for a subject that passes, and for one that fails


@dataclass
class Trees:
    """Nested `if` with numbers for leaves, whose conditions compare a feature with numbers."""

    subjects: dict[str, Expression] = field(default_factory=dict)  # by their text
    tests: list[tuple[str, _Test]] = field(default_factory=list)
    children: list[list[int]] = field(default_factory=list)
    leaves: list[float] = field(default_factory=list)
    roots: list[int] = field(default_factory=list)

    def add(self, root: Expression, seen: set[Expression]) -> bool:
        """Take `root` if it is a tree. The branches looked at go in `seen`."""
        nodes, branches = [ungrouped(root)], []
        if isinstance(nodes[0], Literal):
            return False
        for node in nodes:
            if isinstance(node, Literal):
                continue
            if isinstance(node, Call):
                seen.add(node)
            if (branch := _branch(node)) is None:
                return False
            branches.append(branch)
            nodes += branch.sides
        # As in a `Forest`, a link is a branch's number, or the complement of a leaf's.
        links = {branch.node: number for number, branch in enumerate(branches, len(self.tests))}
        for node in nodes:
            if isinstance(node, Literal):
                links[node] = ~len(self.leaves)
                self.leaves.append(node.value)
        for _, test, sides in branches:
            self.subjects.setdefault(name := feature_name(test.subject), test.subject)
            self.tests.append((name, test))
            self.children.append([links[side] for side in sides])
        self.roots.append(links[nodes[0]])
        return True

    def total(self, g: Builder, subjects: Sequence[Named]) -> Named:
        """Their sum, given the scalar for each of `self.subjects`."""
        sizes, columns = common_sizes(subjects), {name: column for column, name in enumerate(self.subjects)}
        tests = [test for _, test in self.tests]
        forest = Forest(
            roots=np.array(self.roots),
            features=np.array([columns[name] for name, _ in self.tests]),
            thresholds=np.array([test.threshold for test in tests], np.float64),
            sets={branch: np.unique(test.members) for branch, test in enumerate(tests) if test.members},
            nan_passes=np.array([test.nan_passes for test in tests]),
            children=np.array(self.children),
            weights=np.array(self.leaves)[:, None],
            first_targets=np.zeros(len(self.leaves), np.int64),
            targets=1,
        )
        column = dims.product(sizes.values()), 1
        rows = g.concat([g.reshape(g.cast(spread(g, x, sizes), DType.FLOAT64), column) for x in subjects], 1)
        scores = g.emit(TreeEnsemble(forest, "add"), rows)
        return Named(g.reshape(scores, list(sizes.values())), tuple(sizes))


def summands(node: Expression, seen: set[Expression]) -> list[Expression]:
    found = []
    while isinstance(node, Operation) and node.operator == "+":
        seen.add(node)
        node, right = node.operands
        found.append(right)
    return [node, *reversed(found)]


def _branch(node: Expression) -> _Branch | None:
    match node:
        case Call(name="if", arguments=[condition, a, b, *hint], output="") if _is_hint(hint):
            if test := _test(condition):
                sides = [ungrouped(a), ungrouped(b)]
                return _Branch(node, test, sides[::-1] if test.is_negated else sides)
    return None


def _is_feature(node: Expression) -> bool:
    surplus = itertools.islice(descendants(node), _MAX_FEATURE_NODES, None)
    return isinstance(node, Call | Slice) and next(surplus, None) is None


def _is_hint(rest: Sequence[Expression]) -> bool:
    return len(rest) < 2 and all(isinstance(hint, Literal) and 0 <= hint.value <= 1 for hint in rest)


def _test(condition: Expression) -> _Test | None:
    match ungrouped(condition):
        case Operation(operator="!", operands=[inner]) if test := _comparison(inner):
            return replace(test, is_negated=not test.is_negated)
        case Operation(operator="||", operands=pair):
            for missing, other in pair, pair[::-1]:
                test = _comparison(other)
                if test and _is_nan_check(ungrouped(missing), test.subject):
                    return replace(test, nan_passes=not test.is_negated)
    return _comparison(condition)


def _is_nan_check(node: Expression, subject: Expression) -> bool:
    return _is_feature(node) and feature_name(node) == f"isNan({feature_name(subject)})"


def _comparison(condition: Expression) -> _Test | None:
    node = ungrouped(condition)
    if not isinstance(node, Operation) or not _is_feature(subject := node.operands[0]):
        return None
    numbers = tuple(x.value for x in node.operands[1:] if isinstance(x, Literal) and math.isfinite(x.value))
    if not numbers or len(numbers) < len(node.operands) - 1:
        return None
    if node.operator in ("in", "==", "!="):
        return _Test(subject, members=numbers, is_negated=node.operator == "!=")
    if node.operator not in ("<", "<=", ">", ">="):
        return None
    threshold = math.nextafter(numbers[0], -math.inf) if node.operator in ("<", ">=") else numbers[0]
    is_above = node.operator.startswith(">")
    return _Test(subject, threshold, is_negated=is_above, nan_passes=is_above)
