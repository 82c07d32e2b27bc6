"""The reference target: each operator's NumPy meaning, with no rewrite in between."""

from __future__ import annotations

from graphkiln.ir import Module
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Executable
from graphkiln.schedule.interpreted import Interpreted
from graphkiln.schedule.pipeline import Pipeline
from graphkiln.schedule.segments import Splitter

PIPELINE = Pipeline({}, Splitter((), ()))  # no stage and no kernel, so it shares no fault with the others


def build(module: Module, options: Options) -> Executable:
    return Interpreted(module, {name.split()[0] for node in module.graph.walk() for name in node.origin})
