"""If."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.errors import GraphkilnError, ModelError, NeedsExample
from graphkiln.frontends.onnx.lowering import Subgraph
from graphkiln.frontends.onnx.merging import FreshSizes, RanksDiffer, local_symbols, merge
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import one_size, scalar
from graphkiln.ir import DType, Value
from graphkiln.ir.scope import Scope
from graphkiln.ops import Builder, If


@dataclass
class _Branch:
    scope: Scope
    outputs: list[Value]

    def only(self, wanted: Sequence[bool]) -> _Branch:
        return _Branch(self.scope, list(itertools.compress(self.outputs, wanted)))

    def inline(self, g: Builder) -> list[Value]:
        captures = self.scope.captures(self.outputs)
        return g.inline(self.scope.close(self.outputs, captures), captures)


@importer("If")
def if_(
    g: Builder, condition: Value, *, node: NodeInfo, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Value | None]:
    if len(then_branch.body.outputs) != len(else_branch.body.outputs):
        raise ModelError("its branches differ in their number of outputs")
    condition = truth(g, condition)
    if condition.data is not None:
        return then_branch() if condition.data else else_branch()
    then, otherwise = _attempt(g, condition, then_branch), _attempt(g, condition, else_branch)
    if isinstance(then, GraphkilnError):
        return _avoid(g, condition, True, then, otherwise)
    if isinstance(otherwise, GraphkilnError):
        return _avoid(g, condition, False, otherwise, then)
    try:
        wanted = node.outputs[: len(then.outputs)]  # the others need not even agree in rank
        results = iter(_choose_while_running(g, condition, then.only(wanted), otherwise.only(wanted)))
        return [next(results) if is_wanted else None for is_wanted in wanted]
    except RanksDiffer:
        return (then if g.assume(one_size(g, condition)) else otherwise).inline(g)


def truth(g: Builder, condition: Value) -> Value:
    if condition.dtype is not DType.BOOL:
        raise ModelError(f"the condition must be bool, not {condition.dtype}")
    return scalar(g, condition)


def _attempt(g: Builder, condition: Value, branch: Subgraph) -> _Branch | GraphkilnError:
    try:
        with g.subgraph() as scope:
            return _Branch(scope, branch())
    except GraphkilnError as error:
        if isinstance(error, NeedsExample) and (g.examples is None or g.example_of(condition) is None):
            raise
        return error


def _avoid(
    g: Builder, condition: Value, fails_if: bool, error: GraphkilnError, other: _Branch | GraphkilnError
) -> list[Value]:
    """One branch makes no sense for these shapes, which is an error only for a run that takes it."""
    if isinstance(other, GraphkilnError):
        raise other if isinstance(other, NeedsExample) else error
    if g.example_of(condition) == fails_if:
        raise error
    message = str(error).replace("{", "{{").replace("}", "}}")
    g.require(one_size(g, condition), "==", int(not fails_if), message, guard=True)
    return other.inline(g)


def _choose_while_running(g: Builder, condition: Value, then: _Branch, otherwise: _Branch) -> list[Value]:
    local, fresh = local_symbols(then.scope, otherwise.scope), FreshSizes()
    pairs = zip(then.outputs, otherwise.outputs, strict=True)
    types = tuple(merge(a.type, b.type, local, fresh.for_pair) for a, b in pairs)
    branches = then, otherwise
    captures = list(dict.fromkeys(value for b in branches for value in b.scope.captures(b.outputs)))
    graphs = [branch.scope.close(branch.outputs, captures) for branch in branches]
    return list(g.emit_all(If(types, fresh.symbols, *graphs), condition, *captures))
