"""Groups a graph's nodes into kernels, and plans their memory, under a target's policy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphkiln.ir import Graph, Op
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.fusion import fuse
from graphkiln.schedule.lowerings import PORTABLE_LOWERINGS
from graphkiln.schedule.scheduler import Lowering, Scheduler
from graphkiln.schedule.steps import Schedule


def build_schedule(graph: Graph, lowerings: Mapping[type[Op], Lowering], target: Any = None) -> Schedule:
    """A composite with no lowering is decomposed. Lowerings find `target` on the scheduler."""
    scheduler = Scheduler({**PORTABLE_LOWERINGS, **lowerings}, target)
    inputs, outputs = ([Buffer(x.dtype, x.shape) for x in side] for side in (graph.inputs, graph.outputs))
    scheduler.add_graph(graph, [*map(Formula.of, inputs)], [*map(Formula.of, outputs)])
    schedule = Schedule(inputs, outputs, scheduler.steps)
    fuse(schedule)
    return schedule
