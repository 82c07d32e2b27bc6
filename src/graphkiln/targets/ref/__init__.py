"""The reference target: each operator's NumPy meaning, with no rewrite in between."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from graphkiln.ir import Module, run_graph
from graphkiln.runtime.program import Executable, Tensors


class Reference(Executable):
    def __init__(self, module: Module) -> None:
        self.module, self.inputs, self.outputs = module, module.inputs, module.outputs
        self.fallbacks = tuple({name.split()[0] for node in module.graph.walk() for name in node.origin})

    def run(self, inputs: Tensors) -> Tensors:
        results = run_graph(self.module.graph, [inputs[name] for name in self.inputs])
        return dict(zip(self.module.output_names, map(_fresh, results), strict=True))


def _fresh(result: Any) -> Any:
    if isinstance(result, list):
        return [_fresh(item) for item in result]
    return np.array(result, order="C") if isinstance(result, np.ndarray) else copy.copy(result)
