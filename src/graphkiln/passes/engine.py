"""The rewrite engine: copies a graph node by node, and offers each new node to the rules."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from graphkiln.ir import Constant, Graph, Node, Op, Origin, Value
from graphkiln.ir.checker import InvalidGraph
from graphkiln.ir.op import as_tuple
from graphkiln.ops import Builder, Elementwise

Replacement: TypeAlias = Value | tuple[Value, ...] | None
RuleFunction: TypeAlias = Callable[["Rewriter", Node], Replacement]

MAX_ORIGINS = 16
_MAX_NESTING = 24  # a replacement's nodes are rewritten too; this stops that from following a long chain


@dataclass(frozen=True)
class Rule:
    function: RuleFunction
    subjects: tuple[type[Op] | str, ...]

    def applies_to(self, op: Op) -> bool:
        name = op.function if isinstance(op, Elementwise) else None
        return any(name == s if isinstance(s, str) else isinstance(op, s) for s in self.subjects)


def rewrite(*subjects: type[Op] | str) -> Callable[[RuleFunction], Rule]:
    """Make a rule for nodes of these classes, or of the elementwise functions with these names.

    `function(g, node)` returns None, or what replaces the node's results, with exactly their types.
    """
    return lambda function: Rule(function, subjects)


@dataclass
class RewriteLog:
    """The rewrites that fired, in order. None fires past `limit`, so a wrong answer can be bisected."""

    limit: int | None = None
    fired: list[tuple[str, Origin]] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return self.limit is not None and len(self.fired) >= self.limit


def apply_rules(graph: Graph, rules: Sequence[Rule], log: RewriteLog | None = None) -> Graph:
    """One sweep over a graph and its subgraphs. For each node, the first rule that answers wins.

    It also folds constants, merges common subexpressions and drops dead nodes.
    """
    return Rewriter(graph, rules, log or RewriteLog()).sweep()


class Rewriter(Builder):
    """The builder that rules are handed. The inputs of the node that they see are already rewritten."""

    def __init__(self, source: Graph, rules: Sequence[Rule], log: RewriteLog) -> None:
        super().__init__()
        self.source, self.rules, self.log = source, rules, log
        self.original: Node  # the node of `source` that is being copied
        self.memo: dict[Any, Any] = {}  # for what a rule works out once in a sweep
        self._rules_by_kind: dict[Any, list[Rule]] = {}
        self._reads: dict[Value, int] = {}
        self._nesting = 0

    def reads(self, value: Value) -> int:
        """How often a value is read: by live nodes, by nodes yet to be copied, and as an output."""
        return self._reads.get(value, 0)

    def is_shared(self, value: Value) -> bool:
        return self.reads(value) > 1

    @cached_property
    def source_users(self) -> Mapping[Value, list[Node]]:
        """For rules that look ahead, from `original`."""
        return self.source.users()

    @cached_property
    def source_reads(self) -> Counter[Value]:
        return Counter([*(v for node in self.source.nodes for v in node.inputs), *self.source.outputs])

    def sweep(self) -> Graph:
        copies = self.inputs_like(self.source)
        for value, copy in copies.items():
            self._count([copy], self.source_reads[value])
        nodes = self.scopes[0].nodes
        for node in self.source.nodes:
            self.original, self.origin = node, node.origin
            inputs, op = [copies[value] for value in node.inputs], self._with_rewritten_subgraphs(node)
            first_new, fired = len(nodes), len(self.log.fired)
            for value, copy in zip(node.outputs, self.copy(node, inputs, op), strict=True):
                copies[value] = copy
                self._count([copy], self.source_reads[value])
            replaced = self._count(inputs, -1) if node.outputs else []
            if len(self.log.fired) > fired:
                _inherit_origins(nodes[first_new:], [node, *replaced])
        outputs = tuple(copies[value] for value in self.source.outputs)
        return Graph(tuple(self.scopes[0].inputs), nodes, outputs, self.source.binds).pruned()

    def emit_all(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        scope = self.scopes[-1]
        count = len(scope.nodes)
        results = super().emit_all(op, *inputs)
        is_new = len(scope.nodes) > count and scope.nodes[-1].op is op
        if is_new and (replacement := self._replacement(scope.nodes[-1])):
            results = scope.known[op, inputs] = replacement
        return results

    def _replacement(self, node: Node) -> tuple[Value, ...] | None:
        if self._nesting >= _MAX_NESTING or self.log.is_full:
            return None
        for rule in self._rules_for(node.op):
            self._nesting += 1
            answer = rule.function(self, node)
            self._nesting -= 1
            if answer is None or self.log.is_full:
                continue
            results, name = as_tuple(answer), rule.function.__name__
            if [value.type for value in results] != [value.type for value in node.outputs]:
                raise InvalidGraph(f"{node.where}{name} replaces {node.outputs} by {results}")
            self.log.fired.append((name, node.origin))
            return results
        return None

    def _rules_for(self, op: Op) -> list[Rule]:
        kind = op.function if isinstance(op, Elementwise) else type(op)
        if kind not in self._rules_by_kind:
            self._rules_by_kind[kind] = [rule for rule in self.rules if rule.applies_to(op)]
        return self._rules_by_kind[kind]

    def _with_rewritten_subgraphs(self, node: Node) -> Op:
        subgraphs = node.subgraphs
        if not subgraphs or "adjust" in subgraphs:  # rules could put a view into an attention's
            return node.op
        rewritten = {name: apply_rules(graph, self.rules, self.log) for name, graph in subgraphs.items()}
        return dataclasses.replace(node.op, **rewritten)

    def _count(self, values: Iterable[Value], change: int) -> list[Node]:
        """Change how often values are read. Returns the nodes that this brings to life, or kills."""
        reads, turned = self._reads, []
        step = 1 if change > 0 else -1
        pending = [(value, change) for value in values] if change else []
        while pending:
            value, change = pending.pop()
            before = reads.get(value, 0)
            reads[value] = before + change
            if before and reads[value]:
                continue  # it was live, and still is
            node = value.producer
            if len(node.outputs) == 1 or not any(reads.get(v) for v in node.outputs if v is not value):
                turned.append(node)
                pending += [(operand, step) for operand in node.inputs]
        return turned


def _inherit_origins(new: Sequence[Node], replaced: Sequence[Node]) -> None:
    """An error names a node's first origin, so the replaced nodes of its own kind come first."""
    replaced = [node for node in replaced if not isinstance(node.op, Constant)]
    for node in new:
        ordered = sorted(replaced, key=lambda old: type(old.op) is not type(node.op))
        names = [*(name for old in ordered for name in old.origin), *node.origin]
        node.origin = tuple(dict.fromkeys(names))[:MAX_ORIGINS]
