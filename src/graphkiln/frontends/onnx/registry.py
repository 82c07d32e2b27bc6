"""The table of importers, keyed by domain, operator and opset."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Importer: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Importer)

IMPORTERS: defaultdict[tuple[str, str], dict[int, Importer]] = defaultdict(dict)


def importer(*operators: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Register `function(g, *inputs, **attributes)` for opsets from `since` up to the next registered one.

    A skipped input is None. Keyword-only parameters are the attributes, with ONNX's defaults: strings are
    `str`, lists are `list`, tensors are arrays. A parameter named `node` gets a `NodeInfo`. The function
    returns a value or a sequence of values; those that the node does not name are dropped.
    """

    def register(function: F) -> F:
        for operator in operators:
            IMPORTERS[domain, operator][since] = function
        return function

    return register


def find_importer(domain: str, operator: str, opset: int) -> Importer | None:
    versions = IMPORTERS.get((domain, operator), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
