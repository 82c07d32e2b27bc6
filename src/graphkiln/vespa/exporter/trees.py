"""Tree ensembles as nested `if`, in the forms that Vespa's evaluator for boosted trees recognises."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir import DType
from graphkiln.ops.reductions import identity_of
from graphkiln.ops.trees import Forest, TreeEnsemble
from graphkiln.vespa.exporter import algebra, views
from graphkiln.vespa.exporter.terms import Part, Placed, Term, Use, number_text

MAX_SCORES = 10_000

_MAX_DEPTH = 64  # a subtree that starts deeper is a function of its own


def ensemble(op: TreeEnsemble, x: Placed, rows: int, cell: str) -> Placed:
    """The trees are written out for each row and each target."""
    forest, scores = op.forest, []
    if rows * forest.targets > MAX_SCORES:
        raise ModelError(
            f"{rows} row(s) of {forest.targets} target(s) are past the limit of {MAX_SCORES} scores"
        )
    layout = _Layout(forest)
    for row in range(rows):
        features = {}
        for feature in np.unique(forest.features).tolist():
            features[feature] = term = views.view(x, [], [row, feature], cell).term
            term.label = term.label or f"feature_{feature}"
        targets = [_Target(op, layout, features, target).score(cell) for target in range(forest.targets)]
        scores.append(algebra.concat(targets, [1] * len(targets), 1, cell))
    return algebra.concat(scores, [1] * rows, 0, cell)


class _Layout:
    """Which branches start a function, and which targets the leaves under each link vote for."""

    def __init__(self, forest: Forest) -> None:
        children = forest.children.tolist()
        parents = Counter([*forest.roots.tolist(), *forest.children.ravel().tolist()])
        depths = [0] * len(children)
        self.functions = []  # the children first
        for branch, links in enumerate(children):
            if parents[branch] > 1 or depths[branch] >= _MAX_DEPTH:
                self.functions.append(branch)
                depths[branch] = 0
            for link in links:
                if link >= 0:
                    depths[link] = depths[branch] + 1
        self.functions.reverse()
        width = forest.weights.shape[1]
        self.votes = {
            ~leaf: range(first, first + width) for leaf, first in enumerate(forest.first_targets.tolist())
        }
        for branch in reversed(range(len(children))):
            a, b = (self.votes[link] for link in children[branch])
            self.votes[branch] = range(min(a.start, b.start), max(a.stop, b.stop))


class _Target:
    def __init__(self, op: TreeEnsemble, layout: _Layout, features: dict[int, Term], target: int) -> None:
        self.forest, self.combine, self.votes = op.forest, op.combine, layout.votes
        self.features, self.target = features, target
        self.no_vote = number_text(identity_of(op.combine, DType.FLOAT64))
        self.functions: dict[int, Term] = {}
        for branch in layout.functions:
            self.functions[branch] = Term(self._tree(branch), (), "double", label="subtree")

    def score(self, cell: str) -> Placed:
        """A matrix of one cell."""
        trees = [self._tree(root) for root in self.forest.roots.tolist() if self.target in self.votes[root]]
        if self.combine == "add" or not trees:
            total = [part for tree in trees for part in (" + ", *tree)][1:] or [self.no_vote]
            return _cell(["(", *total, ")"])
        votes = algebra.concat([_cell(tree) for tree in trees], [1] * len(trees), 1, cell)
        return algebra.reduce(self.combine, votes, (1, len(trees)), [1], cell)

    def _tree(self, root: int) -> list[Part]:
        parts: list[Part] = []
        pending: list[int | str] = [root]
        while pending:
            if isinstance(link := pending.pop(), str):
                parts.append(link)
            elif self.target not in self.votes[link]:
                parts.append(self.no_vote)
            elif link < 0:
                parts.append(_bare(self.forest.weights[~link, self.target - self.votes[link].start]))
            elif link in self.functions:
                parts.append(Use(self.functions[link], None))
            else:
                passing, failing = self.forest.children[link].tolist()
                parts += ["if(", *self._test(link), ", "]
                pending += [")", failing, ", ", passing]
        return parts

    def _test(self, branch: int) -> list[Part]:
        forest = self.forest
        x, nan_passes = Use(self.features[forest.features[branch]], None), forest.nan_passes[branch]
        if branch in forest.sets:
            members = forest.sets[branch].tolist()
            listed = ", ".join(_bare(member) for member in members if math.isfinite(member))
            tests: list[list[Part]] = [[x, f" in [{listed}]"]] if listed else []
            tests += [[x, f" == {number_text(member)}"] for member in members if math.isinf(member)]
            tests += [["isNan(", x, ")"]] if nan_passes else []
            either = [part for test in tests for part in (" || ", "(", *test, ")")][1:]
            return tests[0] if len(tests) == 1 else either or ["0"]
        threshold = float(forest.thresholds[branch])
        if not math.isfinite(above := math.nextafter(threshold, math.inf)):
            return ["!(", x, f" > {_bare(threshold)})"] if nan_passes else [x, f" <= {_bare(threshold)}"]
        return ["!(", x, f" >= {_bare(above)})"] if nan_passes else [x, f" < {_bare(above)}"]


def _cell(parts: Sequence[Part]) -> Placed:
    """Vespa compiles a function to machine code only if everything in it is a scalar."""
    return Placed(Term(parts, (), "double", stands_alone=True, label="trees"), (None, None))


def _bare(number: float) -> str:
    return repr(float(number)).removesuffix(".0") if math.isfinite(number) else number_text(number)
