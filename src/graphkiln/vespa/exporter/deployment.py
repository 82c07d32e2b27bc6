"""What Vespa would refuse in an export when it is deployed, though the text itself is valid."""

from __future__ import annotations

import math

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa import cellwise
from graphkiln.frontends.vespa.language.printer import format_expression
from graphkiln.frontends.vespa.language.syntax import (
    Call,
    Expression,
    Group,
    Literal,
    Operation,
    children,
    descendants,
)
from graphkiln.frontends.vespa.lowering import RESERVED
from graphkiln.frontends.vespa.profiles.profile import Profile
from graphkiln.vespa._loading import expression_output

# Vespa's parsers take these for keywords where a name of that kind should be.
NOT_FOR_PROFILES = frozenset({"expression", "value"})
NOT_FOR_INPUTS = frozenset({"expression", "false", "true", "unpack_bits"})
# A function called `inline` does not parse. Any other of these would hide one of Vespa's own.
NOT_FOR_FUNCTIONS = RESERVED | {
    "bm25_for_labels", "expression", "firstphase", "globalphase", "inline", "lightgbm", "num_docs_indexed",
    "queryTermDocumentFrequency", "relevanceScore", "secondphase", "value", "xgboost",
}  # fmt: skip

_SCALAR_FUNCTIONS = {*cellwise.UNARY, *cellwise.BINARY, "if"}


def require_deployable(profile: Profile) -> None:
    for name in NOT_FOR_INPUTS:
        if f"query({name})" in profile.features:
            raise ModelError(f"Vespa cannot parse query({name}); choose another name for it")
    for name, function in profile.functions.items():
        if name in NOT_FOR_FUNCTIONS:
            raise ModelError(f"Vespa reserves the name of function {name}")
        if node := _printed_as_infinity(function.body):
            raise ModelError(
                f"Vespa would turn {format_expression(node)[:60]}, in function {name}, into the word "
                "Infinity, which it then cannot read; write exp(1000) or log(0)"
            )


def _printed_as_infinity(root: Expression) -> Expression | None:
    """Vespa folds operators whose operands are constant, but not a call by itself, and prints the result."""
    constants: set[Expression] = set()
    for node in reversed(list(descendants(root))):
        is_call = isinstance(node, Call) and node.arguments and node.name in _SCALAR_FUNCTIONS
        is_foldable = is_call or isinstance(node, Literal | Operation | Group)
        if is_foldable and constants.issuperset(children(node)):
            constants.add(node)
    pending = [root]
    while pending:
        node = pending.pop()
        is_infix = isinstance(node, Operation) and len(node.operands) == 2
        if not (isinstance(node, Literal) or (is_infix and node in constants)):
            pending += children(node)
        elif math.isinf(_value_of(node)):
            return node
    return None


def _value_of(constant: Expression) -> float:
    if isinstance(constant, Literal):
        return constant.value
    (result,) = expression_output(format_expression(constant), {}).lower().module.graph.outputs
    assert result.data is not None, "operators on numbers are always folded"
    return float(result.data)
