"""Traces a wrong answer to a node of the model, and then to a rewrite."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from graphkiln.diagnostics.trials import Trials
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.onnx import read_model
from graphkiln.passes import RewriteLog
from graphkiln.schedule.interpreted import Interpreted
from graphkiln.targets import target_named


def first_wrong_node(trials: Trials, node: int) -> int:
    """A wrong node whose inputs are all right, among those that lead to `node`, which is wrong."""
    surgeon = trials.surgeon
    while True:
        suspects = (trials.lineage(node) & surgeon.variable) - {node}
        while suspects:
            middle = sorted(suspects)[len(suspects) // 2]
            if trials.is_wrong(middle):
                node, suspects = middle, suspects & trials.lineage(middle) - {middle}
            else:
                suspects -= trials.lineage(middle)
        # A right node, such as a Shape, can hide a wrong one before it.
        if (parent := next(filter(trials.is_wrong, sorted(surgeon.parents(node))), None)) is None:
            return node
        node = parent


def faulty_rewrite(trials: Trials, node: int) -> tuple[dict[str, Any] | None, str]:
    """The first rewrite after which a node is wrong, if there is one, and a sentence that says so.

    The target's pipeline is stopped after fewer and fewer rewrites. Its graph is interpreted, which leaves
    code generation out of it.
    """
    model, inputs = trials.cut(trials.lineage(node), node)
    module = read_model(model, trials.pinned(inputs)).lower(inputs)
    expected, pipeline = trials.reference(model, inputs), target_named(trials.options.target).PIPELINE

    def differs(log: RewriteLog) -> bool:
        rewritten = Interpreted(replace(module, graph=pipeline.prepare(module.graph, log)), ())
        try:
            return bool(trials.tolerance.problems(rewritten.run(inputs), expected))
        except GraphkilnError:
            return True

    whole = RewriteLog()
    if not differs(whole):
        return None, "No rewrite is at fault: the difference comes from code generation or rounding."
    fired = whole.fired
    count = bisect_left(range(len(fired)), True, key=lambda limit: differs(RewriteLog(limit)))
    if count == 0:
        return None, "No rewrite is at fault: the difference is there as soon as the model is imported."
    rule, origin = fired[count - 1]
    nodes = ", ".join(origin) or "no node"
    sentence = f"Rewrite {count} of {len(fired)} is at fault: {rule}, on {nodes}."
    return {"number": count, "rule": rule, "nodes": origin}, sentence
