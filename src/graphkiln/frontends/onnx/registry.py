"""The table of importers, keyed by domain, operator and opset."""

from __future__ import annotations

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, TypeVar

Importer: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Importer)

IMPORTERS: defaultdict[tuple[str, str], dict[int, Importer]] = defaultdict(dict)
CUSTOM: dict[tuple[str, str], Importer] = {}  # from `register_operator`; these come first, in every opset


@dataclass(frozen=True)
class NodeInfo:
    """What an importer may need to know about its node, beyond inputs and attributes."""

    operator: str
    opset: int
    outputs: tuple[bool, ...]  # for each of the node's outputs, whether anything reads it
    named_outputs: int  # how many of them are not left blank


def importer(*operators: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Register `function(g, *inputs, **attributes)` for opsets from `since` up to the next registered one.

    A skipped input is None. Keyword-only parameters are the attributes, with ONNX's defaults: strings are
    `str`, lists are `list`, tensors are arrays. A parameter named `node` gets a `NodeInfo`. The function
    returns a value or a sequence of values; those that are not wanted may be None or left off.

    Annotations are checked before the call: a `Value` may not be skipped, an attribute must have its
    parameter's type, and a `Literal` lists the values that are allowed.
    """

    def register(function: F) -> F:
        for operator in operators:
            IMPORTERS[domain, operator][since] = function
        return function

    return register


@cache
def load_importers() -> None:
    package = importlib.import_module(f"{__package__}.operators")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def find_importer(domain: str, operator: str, opset: int) -> Importer | None:
    load_importers()
    versions = IMPORTERS.get((domain, operator), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
