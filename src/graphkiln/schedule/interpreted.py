"""A graph that the interpreter runs."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir import Module, run_graph
from graphkiln.runtime.program import Executable, Tensors
from graphkiln.schedule.segments import Segment


class Interpreted(Executable):
    def __init__(self, module: Module, fallbacks: Iterable[str]) -> None:
        self.module, self.inputs, self.outputs = module, module.inputs, module.outputs
        self.fallbacks = tuple(fallbacks)

    def run(self, inputs: Tensors) -> Tensors:
        results = run_graph(self.module.graph, [inputs[name] for name in self.inputs])
        try:
            return dict(zip(self.module.output_names, map(_fresh, results), strict=True))
        except MemoryError as error:  # a broadcast takes no memory until it is copied
            raise InputError(f"out of memory for an output: {error}") from None

    def release_memory(self) -> None:
        for node in self.module.graph.walk():
            if isinstance(node.op, Segment):
                node.op.code.release_memory()


def _fresh(result: Any) -> Any:
    if isinstance(result, list):
        return [_fresh(item) for item in result]
    return np.array(result, order="C") if isinstance(result, np.ndarray) else copy.copy(result)
