"""The order that the rules run in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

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
from graphkiln.passes.engine import Replacement, RewriteLog, Rule, apply_rules, rewrite

# Tidying moves data about less; simplifying also computes less; recovering finds an operator, such as GELU
# or attention, that an exporter spelt out in pieces.
TIDYING = (*views.RULES, *casts.RULES, *concats.RULES)
SIMPLIFYING = (*TIDYING, *algebra.RULES, *indices.RULES, *padding.RULES, *regrouping.RULES)
RECOVERING = (*activations.RULES, *normalisation.RULES, *attention.RULES)


class Stage(NamedTuple):
    """Some sweeps over a graph. They are skipped unless `is_needed(graph)`.

    A sweep is a list of rules or, where it must see the whole graph at once, a function.
    """

    sweeps: Sequence[Sequence[Rule] | Callable[[Graph, RewriteLog], Graph]]
    is_needed: Callable[[Graph], bool] = lambda graph: True


# The stages that suit every target. Recovery has a sweep to itself first, since folding scales and moving
# slices would break up its patterns.
PORTABLE = {
    "sweep-1": Stage([(*SIMPLIFYING, *RECOVERING)]),
    "sweep-2": Stage([(*SIMPLIFYING, *RECOVERING, *weights.RULES, *narrowing.RULES)]),
    "sweep-3": Stage([siblings.RULES]),
}


def expansion(keep: Callable[[Node], bool]) -> Stage:
    """Decomposes every composite that `keep` refuses, those inside decompositions included."""

    @rewrite(Composite)
    def decompose(g: Builder, node: Node) -> Replacement:
        return None if keep(node) else node.op.decompose(g, *node.inputs)

    return Stage([(decompose, *TIDYING)])


def run_stages(graph: Graph, stages: Iterable[Stage], log: RewriteLog | None = None) -> Graph:
    for stage in stages:
        for sweep in stage.sweeps if stage.is_needed(graph) else ():
            graph = sweep(graph, log or RewriteLog()) if callable(sweep) else apply_rules(graph, sweep, log)
    return graph


def optimise(graph: Graph, log: RewriteLog | None = None) -> Graph:
    """The same function, with the same input and output types, after every portable rewrite."""
    return run_stages(graph, PORTABLE.values(), log)
