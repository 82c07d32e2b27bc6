"""Branches and loops. The values that a subgraph reads from outside are its last inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.errors import InputError, ModelError
from graphkiln.ir import Bindings, Dim, DType, Graph, Op, Symbol, TensorType, Type, Value, run_graph
from graphkiln.ir.dims import substitute
from graphkiln.ops.builder import Builder
from graphkiln.ops.shape_rules import concrete

TRUTH = TensorType(DType.BOOL, ())
COUNT = TensorType(DType.INT64, ())
UNEVEN_STACK = "the shape of a scan output changes between iterations"


@dataclass(frozen=True)
class _Control(Op):
    results: tuple[Type, ...]
    fresh: tuple[Symbol, ...]  # the sizes in `results` that only running can tell

    pure = False  # its subgraphs may draw random numbers

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.fresh


@dataclass(frozen=True)
class If(_Control):
    """`If(condition, *captures)`. Both branches take all the captures."""

    then: Graph
    otherwise: Graph

    def infer(self, condition: Type, *captures: Type) -> tuple[Type, ...]:
        if condition != TRUTH:
            raise ModelError(f"the condition must be one bool, not {condition}")
        return self.results

    def run(self, sizes: Bindings, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(run_graph(self.then if inputs[0] else self.otherwise, inputs[1:], sizes))


@dataclass(frozen=True)
class Loop(_Control):
    """`Loop(limit, condition, *carried, *captures)` gives `(*carried, *stacked)`.

    The body maps `(iteration, *carried, *captures)` to `(condition, *carried, *slices)`, and binds a symbol
    for each carried size that changes. With no iterations, the fresh sizes of `stacked` are 0.
    """

    body: Graph
    carried: int

    def infer(self, limit: Type, condition: Type, *rest: Type) -> tuple[Type, ...]:
        if (limit, condition) != (COUNT, TRUTH) or self.body.outputs[0].type != TRUTH:
            raise ModelError("a loop needs one int64 as its trip count, and one bool as its condition")
        return self.results

    def run(self, sizes: Bindings, inputs: Sequence[Any]) -> tuple[Any, ...]:
        limit, condition, *rest = inputs
        carried, captures = rest[: self.carried], rest[self.carried :]
        trips: list[list[Any]] = []
        while condition and len(trips) < limit:
            iteration = np.array(len(trips), np.int64)
            condition, *results = run_graph(self.body, [iteration, *carried, *captures], sizes)
            carried = results[: self.carried]
            trips.append(results[self.carried :])
        stacked = []
        for position, type in enumerate(self.results[self.carried :]):
            assert isinstance(type, TensorType)
            slices = [trip[position] for trip in trips]
            if len({part.shape for part in slices}) > 1:
                raise InputError(UNEVEN_STACK)
            empty = concrete([substitute(dim, sizes | dict.fromkeys(self.fresh, 0)) for dim in type.shape])
            stacked.append(np.stack(slices) if slices else np.empty(empty, type.dtype.numpy))
        return (*carried, *stacked)


def counted_loop(
    g: Builder, trips: Dim | Value, step: Callable[..., Sequence[Value]], *initial: Value
) -> tuple[Value, ...]:
    """Build a `Loop` whose carried values keep their types. It gives their last values, and then the stacks.

    `step(trip, *carried)` gives `(*carried, *slices)`, and may read outer values.
    """
    limit = trips if isinstance(trips, Value) else g.constant(trips, DType.INT64)
    with g.subgraph() as scope:
        results = step(g.input(COUNT), *(g.input(x.type) for x in initial))
        outputs = [g.constant(True), *results]
    stacks = (TensorType(x.dtype, (*g.sizes_in(limit), *x.shape)) for x in results[len(initial) :])
    types, captures = (*(x.type for x in initial), *stacks), scope.captures(outputs)
    loop = Loop(types, (), scope.close(outputs, captures), len(initial))
    return g.emit_all(loop, limit, g.constant(True), *initial, *captures)
