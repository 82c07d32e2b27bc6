"""The order that the rules run in."""

from __future__ import annotations

from collections.abc import Callable

from graphkiln.ir import Graph, Node
from graphkiln.ops import Builder, Composite
from graphkiln.passes import casts, views
from graphkiln.passes.engine import Replacement, RewriteLog, apply_rules, rewrite

TIDYING = (*views.RULES, *casts.RULES)


def optimise(graph: Graph, log: RewriteLog | None = None) -> Graph:
    """The same function, with the same input and output types, after every portable rewrite."""
    return apply_rules(graph, TIDYING, log)


def expand_composites(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """Decompose every composite that `keep` refuses, those inside decompositions included."""

    @rewrite(Composite)
    def decompose(g: Builder, node: Node) -> Replacement:
        return None if keep(node) else node.op.decompose(g, *node.inputs)

    return apply_rules(graph, (decompose, *TIDYING))
