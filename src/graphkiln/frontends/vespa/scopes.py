"""What names mean at a place in an expression."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from graphkiln.frontends.vespa.syntax import Call, Expression, Group, bare_name
from graphkiln.frontends.vespa.tensors import Tensor


@dataclass(eq=False)
class Argument:
    """What a function was called with. It is lowered only when read, since it may be a field's name."""

    expression: Expression
    scope: Scope
    tensor: Tensor | None = None


@dataclass(frozen=True)
class Scope:
    names: Mapping[str, Tensor | Argument] = field(default_factory=dict)
    is_closed: bool = False  # a lambda sees nothing but its parameters
    is_call: bool = False  # of a function with parameters

    def extended(self, names: Mapping[str, Tensor]) -> Scope:
        return replace(self, names={**self.names, **names})

    def passed(self, node: Expression) -> Expression:
        """What the caller wrote for a parameter, and any other node as it is."""
        scope = self
        while isinstance(argument := scope.names.get(bare_name(node) or ""), Argument):
            node, scope = argument.expression, argument.scope
        return node

    def feature(self, node: Call) -> Call:
        return replace(node, arguments=tuple(map(self.passed, node.arguments)))

    def name(self, node: Expression) -> str:
        if name := bare_name(self.passed(node)) or bare_name(node):
            return name
        raise node.at.error("expected a name here")

    def several_names(self, node: Expression) -> list[str]:
        return [self.name(item) for item in (node.items if isinstance(node, Group) else [node])]
