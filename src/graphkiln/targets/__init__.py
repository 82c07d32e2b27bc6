"""What a graph is compiled to."""

import importlib
from types import ModuleType


def target_named(name: str) -> ModuleType:
    """The package of a target that runs graphs. It has a `PIPELINE`, and `build(module, options)`."""
    return importlib.import_module(f"graphkiln.targets.{name}")
