"""The order that the rules run in."""

from __future__ import annotations

from collections.abc import Callable

from graphkiln.ir import Graph, Node
from graphkiln.ops import Builder, Composite
from graphkiln.passes import (
    activations,
    algebra,
    attention,
    casts,
    concats,
    indices,
    narrowing,
    normalisation,
    padding,
    regrouping,
    siblings,
    views,
    weights,
)
from graphkiln.passes.engine import Replacement, RewriteLog, apply_rules, rewrite

TIDYING = (*views.RULES, *casts.RULES, *concats.RULES)
SIMPLIFYING = (*TIDYING, *algebra.RULES, *indices.RULES, *padding.RULES, *regrouping.RULES)
RECOVERING = (*activations.RULES, *normalisation.RULES, *attention.RULES)

# Recovery has a sweep to itself first, since folding scales and moving slices would break up its patterns.
SWEEPS = (
    (*SIMPLIFYING, *RECOVERING),
    (*SIMPLIFYING, *RECOVERING, *weights.RULES, *narrowing.RULES),
    siblings.RULES,
)


def optimise(graph: Graph, log: RewriteLog | None = None) -> Graph:
    """The same function, with the same input and output types, after every portable rewrite."""
    log = log or RewriteLog()
    for rules in SWEEPS:
        graph = apply_rules(graph, rules, log)
    return graph


def expand_composites(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """Decompose every composite that `keep` refuses, those inside decompositions included."""

    @rewrite(Composite)
    def decompose(g: Builder, node: Node) -> Replacement:
        return None if keep(node) else node.op.decompose(g, *node.inputs)

    return apply_rules(graph, (decompose, *TIDYING))
