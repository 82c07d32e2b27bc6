"""Checks on calls: the arguments that a built-in function takes, and how far a profile's own expand."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import cache

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.functions import FUNCTIONS
from graphkiln.frontends.vespa.language.steps import Steps
from graphkiln.frontends.vespa.language.syntax import Call, descendants
from graphkiln.frontends.vespa.profiles.profile import Function

MAX_EXPANSION = 200_000


def require_count(name: str, given: int, least: int, most: int | None) -> None:
    if given < least or (most is not None and given > most):
        wanted = {None: f"at least {least}", least: str(least)}.get(most, f"{least} to {most}")
        raise ModelError(f"{name} takes {wanted} argument(s), not {given}")


@cache
def argument_kinds(name: str, count: int) -> list[str]:
    """The annotation of the parameter that each argument of a built-in function goes to."""
    _, *parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    is_open = parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL
    least = sum(parameter.default is parameter.empty for parameter in parameters) - is_open
    require_count(name, count, least, None if is_open else len(parameters))
    return [parameters[min(position, len(parameters) - 1)].annotation for position in range(count)]


class Expansion:
    """A function with parameters is lowered again for each call, so a short text can stand for a vast one."""

    def __init__(self, functions: Mapping[str, Function]) -> None:
        self._functions = functions
        self._sizes: dict[str, int | None] = {}  # None while it is being counted
        self._total = 0

    def admit(self, name: str) -> Steps[None]:
        """Count a call, with all the calls that it makes in turn."""
        self._total += yield self._size(name)
        if self._total > MAX_EXPANSION:
            raise ModelError(f"functions with parameters expand to more than {MAX_EXPANSION} operations")

    def _size(self, name: str) -> Steps[int]:
        if name not in self._sizes:
            self._sizes[name] = None
            nodes = list(descendants(self._functions[name].body))
            size = len(nodes)
            for node in nodes:
                if isinstance(node, Call) and node.arguments and self._takes_arguments(node.name):
                    size += yield self._size(node.name)
            self._sizes[name] = min(size, MAX_EXPANSION + 1)
        if (known := self._sizes[name]) is None:
            raise ModelError(f"function {name} calls itself")
        return known

    def _takes_arguments(self, name: str) -> bool:
        return name in self._functions and bool(self._functions[name].parameters)
