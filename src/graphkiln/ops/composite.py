"""Operators that stay whole because a target can be faster for knowing them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from graphkiln.ir import Bindings, DType, Op, TensorType, Value, run_graph
from graphkiln.ir.op import as_tuple
from graphkiln.ops.builder import Builder


@dataclass(frozen=True)
class Composite(Op):
    """Its meaning is `decompose(g, *inputs)`, which builds the same results from simpler operators."""

    decompose: ClassVar[Callable[..., Value | tuple[Value, ...]]]

    def run(self, sizes: Bindings, inputs: Sequence[Any]) -> tuple[Any, ...]:
        g = Builder()
        operands = [g.input(TensorType(DType.of(array.dtype), array.shape)) for array in inputs]
        results = self.with_sizes(sizes).decompose(g, *operands)
        return tuple(run_graph(g.finish(as_tuple(results)), inputs))
