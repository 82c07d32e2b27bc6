"""What names mean at a place in an expression."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.language.syntax import Call, Expression, Group, bare_name
from graphkiln.frontends.vespa.named import Named

MAX_NAMES = 128  # that a generated tensor's cell can see


@dataclass(eq=False)
class Argument:
    """What a function was called with. It is lowered only when read, since it may be a field's name."""

    expression: Expression
    scope: Scope
    tensor: Named | None = None


@dataclass(frozen=True)
class Scope:
    names: Mapping[str, Named | Argument] = field(default_factory=dict)
    is_closed: bool = False  # a lambda sees nothing but its parameters
    is_call: bool = False  # of a function with parameters

    def extended(self, names: Mapping[str, Named]) -> Scope:
        if len(visible := {**self.names, **names}) > MAX_NAMES:
            raise ModelError(f"it sees more than the limit of {MAX_NAMES} indices and parameters")
        return replace(self, names=visible)

    def argument(self, node: Expression) -> Argument:
        """`node` as the argument of a call. A parameter that is only handed on stays the same argument."""
        bound = self.names.get(bare_name(node) or "")
        return bound if isinstance(bound, Argument) else Argument(node, self)

    def passed(self, node: Expression) -> Expression:
        """What the caller wrote for a parameter, and any other node as it is."""
        return self.argument(node).expression

    def feature(self, node: Call) -> Call:
        return replace(node, arguments=tuple(map(self.passed, node.arguments)))

    def name(self, node: Expression) -> str:
        if name := bare_name(self.passed(node)) or bare_name(node):
            return name
        raise node.at.error("expected a name here")

    def several_names(self, node: Expression) -> list[str]:
        return [self.name(item) for item in (node.items if isinstance(node, Group) else [node])]
