"""Finds what a mask hides, so that attention can pass over those keys."""

from __future__ import annotations

from graphkiln.ir import DType, Graph, Node, Value
from graphkiln.ops import Cast, Elementwise, View
from graphkiln.schedule.expressions import Apply, Expression, Literal, Result, walk
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler

_HIDING = -1e30  # no real score can make up for this. Exporters write -inf, or the lowest float.
_LEAST_SCALE = 1e-4  # of a score that is already hidden, which then still is
_MAX_INLINED_NODES = 12  # a longer formula would cost more for each score than reading it
_NEVER = Literal(False, DType.BOOL)


def hidden_scores(adjusted: Formula) -> Formula:
    """True where a weight is 0 whatever the raw score, as long as its query can see some other key."""
    return Formula(adjusted.shape, _hidden(adjusted.expression))


def _hidden(x: Expression) -> Expression:
    match x:
        case Literal():
            return Literal(True, DType.BOOL) if float(x.value) <= _HIDING else _NEVER
        case Apply("select", (condition, *sides)) if not _reads_score(condition):
            a, b = map(_hidden, sides)
            return _NEVER if a is b is _NEVER else Apply("select", (condition, a, b), DType.BOOL)
        case _ if not _reads_score(x):
            return Apply("le", (x, Literal(_HIDING, x.dtype)), DType.BOOL) if _can_hide(x.dtype) else _NEVER
        case Apply("add", sides):
            a, b = map(_hidden, sides)
            return a if b is _NEVER else b if a is _NEVER else Apply("or", (a, b), DType.BOOL)
        case Apply("mul", (inner, Literal(scale)) | (Literal(scale), inner)) if float(scale) >= _LEAST_SCALE:
            return _hidden(inner)
        case Apply("max", (inner, Literal(floor)) | (Literal(floor), inner)) if float(floor) <= _HIDING:
            return _hidden(inner)
        case Apply("cast", (inner,)) if inner.dtype.is_float and _can_hide(x.dtype):
            return _hidden(inner)
    return _NEVER


def _can_hide(dtype: DType) -> bool:
    return dtype in (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)


def _reads_score(x: Expression) -> bool:
    return any(isinstance(part, Result) for part in walk(x))


def mask_formula(s: Scheduler, mask: Value, contiguous: int) -> Formula:
    """A mask that is made from rows and columns, as a causal one is, is computed where it is used.

    Stored, it would be read again by every head of every layer, and grow with the square of the length.
    Any other is stored with the axis `contiguous` innermost.
    """
    nodes: dict[Node, None] = {}
    leaves: dict[Value, None] = {}

    def trace(value: Value, depth: int) -> bool:
        if value.rank < 2 or 1 in value.shape[-2:] or value.tensor.size == 1:
            leaves[value] = None
            return s.is_settled(value)
        node = value.producer
        is_cheap = isinstance(node.op, Elementwise | Cast | View) and depth < _MAX_INLINED_NODES
        if node not in nodes and not (is_cheap and all(trace(x, depth + 1) for x in node.inputs)):
            return False
        nodes[node] = None
        return len(nodes) <= _MAX_INLINED_NODES

    if trace(mask, 0) and nodes:
        stored = {node.output: s[node.output] for node in nodes}
        graph = Graph(tuple(leaves), list(nodes), (mask,))
        (formula,) = s.add_graph(graph, list(map(s.repeatable, leaves)), lazy=True)
        s.formulas.update(stored)  # for any other reader
        return formula
    if s.repeatable(mask).is_stored:
        s.contiguous(mask, contiguous)
    return s[mask]
