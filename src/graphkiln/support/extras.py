"""Packages that only some features need."""

from __future__ import annotations

import importlib
from types import ModuleType

from graphkiln.errors import GraphkilnError


def require(module: str, purpose: str, requirement: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise GraphkilnError(f"{purpose} needs {module}: pip install '{requirement}'") from None
