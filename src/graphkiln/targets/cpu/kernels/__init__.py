"""The kernels, a folder to a family. Importing a file registers its lowerings."""

import importlib
import pkgutil


def register_all() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
