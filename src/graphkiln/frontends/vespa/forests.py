"""Recognises sums of decision trees, so that a run follows one path through each and not all of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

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
from graphkiln.frontends.vespa.named import Named, common_sizes, scalar, spread
from graphkiln.ir import DType, dims
from graphkiln.ops import Builder
from graphkiln.ops.trees import Forest, TreeEnsemble

MIN_BRANCHES = 32  # fewer are quicker as selections, which vectorise

_MAX_FEATURE_NODES = 64  # each is printed, so conditions nested in conditions would take quadratic time

Node = TypeVar("Node")


@dataclass(frozen=True)
class Split:
    """`subject <= threshold` or `subject in members`, as in a `Forest`, or the opposite of that."""

    subject: Expression
    threshold: float = 0
    members: tuple[float, ...] | None = None
    is_negated: bool = False
    nan_passes: bool = False


@dataclass
class Trees:
    """Nested `if` with numbers for leaves, whose conditions compare a feature with numbers."""

    subjects: dict[str, Expression] = field(default_factory=dict)  # by their text
    tests: list[tuple[str, Split]] = field(default_factory=list)
    children: list[list[int]] = field(default_factory=list)
    leaves: list[float] = field(default_factory=list)
    roots: list[int] = field(default_factory=list)
    _names: dict[Expression, str] = field(default_factory=dict)  # of the subjects, which splits may share

    def add(self, root: Node, read: Callable[[Node], float | tuple[Split, list[Node]] | None]) -> bool:
        """Take a tree, unless `read` gives None for a node of it.

        It gives a leaf's number, or a branch's test and its sides: for passing it, and for failing.
        """
        nodes, parts = [root], []
        for node in nodes:
            if (part := read(node)) is None:
                return False
            parts.append(part)
            nodes += part[1] if isinstance(part, tuple) else ()
        # As in a `Forest`, a link is a branch's number, or the complement of a leaf's.
        links = []
        for part in parts:
            if isinstance(part, tuple):
                links.append(len(self.tests))
                self.tests.append((self._name_of(part[0].subject), part[0]))
            else:
                links.append(~len(self.leaves))
                self.leaves.append(part)
        self.roots.append(links[0])
        self.children += [links[first : first + 2] for first in range(1, len(links), 2)]  # breadth first
        return True

    def add_expression(self, root: Expression, seen: set[Expression]) -> bool:
        """Take `root` if it is a tree. The branches looked at go in `seen`."""

        def read(node: Expression) -> float | tuple[Split, list[Expression]] | None:
            if isinstance(node, Call):
                seen.add(node)
            return node.value if isinstance(node, Literal) else _branch(node)

        return not isinstance(ungrouped(root), Literal) and self.add(ungrouped(root), read)

    def _name_of(self, subject: Expression) -> str:
        if subject not in self._names:
            self._names[subject] = feature_name(subject)
            self.subjects.setdefault(self._names[subject], subject)
        return self._names[subject]

    def total(self, g: Builder, subjects: Sequence[Named]) -> Named:
        """Their sum, given the scalar for each of `self.subjects`."""
        if not self.tests:
            return scalar(g, sum(self.leaves))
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


def _branch(node: Expression) -> tuple[Split, list[Expression]] | None:
    match node:
        case Call(name="if", arguments=[condition, a, b, *hint], output="") if _is_hint(hint):
            if test := _test(condition):
                sides = [ungrouped(a), ungrouped(b)]
                return test, sides[::-1] if test.is_negated else sides
    return None


def _is_feature(node: Expression) -> bool:
    surplus = itertools.islice(descendants(node), _MAX_FEATURE_NODES, None)
    return isinstance(node, Call | Slice) and next(surplus, None) is None


def _is_hint(rest: Sequence[Expression]) -> bool:
    return len(rest) < 2 and all(isinstance(hint, Literal) and 0 <= hint.value <= 1 for hint in rest)


def _test(condition: Expression) -> Split | None:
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


def _comparison(condition: Expression) -> Split | None:
    node = ungrouped(condition)
    if not isinstance(node, Operation) or not _is_feature(subject := node.operands[0]):
        return None
    numbers = tuple(x.value for x in node.operands[1:] if isinstance(x, Literal) and math.isfinite(x.value))
    if not numbers or len(numbers) < len(node.operands) - 1:
        return None
    if node.operator in ("in", "==", "!="):
        return Split(subject, members=numbers, is_negated=node.operator == "!=")
    if node.operator not in ("<", "<=", ">", ">="):
        return None
    threshold = math.nextafter(numbers[0], -math.inf) if node.operator in ("<", ">=") else numbers[0]
    is_above = node.operator.startswith(">")
    return Split(subject, threshold, is_negated=is_above, nan_passes=is_above)
