"""Groups a graph's nodes into kernels, and plans their memory, under a target's policy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphkiln.ir import Graph, Op
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.fusion import fuse
from graphkiln.schedule.growth import find_growths
from graphkiln.schedule.lowerings import PORTABLE_LOWERINGS
from graphkiln.schedule.scheduler import Lowering, Scheduler
from graphkiln.schedule.steps import Schedule


def build_schedule(
    graph: Graph, lowerings: Mapping[type[Op], Lowering], target: Any = None, *, grows: bool = False
) -> Schedule:
    """A composite with no lowering is decomposed. Lowerings find `target` on the scheduler.

    With `grows`, an output that extends an input can share its memory, as `growth.py` describes.
    """
    scheduler = Scheduler({**PORTABLE_LOWERINGS, **lowerings}, target)
    inputs, outputs = ([Buffer(x.dtype, x.shape) for x in side] for side in (graph.inputs, graph.outputs))
    scheduler.growths = find_growths(graph, inputs, outputs) if grows else {}
    growths = list(dict.fromkeys(scheduler.growths.values()))
    roomy = {x: growth.view(x, x.shape) for growth in growths for x in (growth.source, growth.result)}
    scheduler.add_graph(graph, *([roomy.get(x) or Formula.of(x) for x in side] for side in (inputs, outputs)))
    schedule = Schedule(inputs, outputs, scheduler.steps, growths)
    fuse(schedule)
    return schedule
