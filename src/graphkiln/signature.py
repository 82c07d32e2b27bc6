"""How a program describes its inputs and outputs."""

from __future__ import annotations

import importlib
from collections import namedtuple
from typing import Any

import numpy as np


class Spec(namedtuple("Spec", "type_name shape kind required", defaults=("tensor", True))):
    """One input or output.

    `shape` gives a dynamic axis by name, and is None where even the rank may vary. `kind` is "tensor" (an
    array), "sequence" (a list) or "map" (a dict), or one of these after "optional " (it may be None).
    An input that is not `required` may be left out. Such an output may be an empty placeholder.
    """

    __slots__ = ()

    type_name: str
    shape: tuple[int | str, ...] | None
    kind: str
    required: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type_name not in np.sctypeDict:
            importlib.import_module("ml_dtypes")  # registers its names with NumPy, and is slow to import
        return np.dtype(self.type_name)

    def __repr__(self) -> str:
        element = "string" if self.type_name == "object" else self.type_name
        tensor = f"{element}[{'...' if self.shape is None else ', '.join(map(str, self.shape))}]"
        return tensor if self.kind == "tensor" else f"{self.kind} of {tensor}"
