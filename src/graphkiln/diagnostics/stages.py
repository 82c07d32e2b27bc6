"""Prints a model part of the way through its target's pipeline."""

from __future__ import annotations

import sys

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Module
from graphkiln.ir.printer import format_graph
from graphkiln.passes.pipeline import PORTABLE
from graphkiln.runtime.options import Options
from graphkiln.schedule.printer import format_schedule
from graphkiln.targets import cpu, target_named
from graphkiln.targets.cpu.toolchain.llvm import compile_assembly

_NATIVE_STAGES = {
    "schedule": lambda program: format_schedule(program.schedule),
    "llvm": lambda program: str(program.unit),
    "assembly": lambda program: compile_assembly(program.unit, sys.platform),
}


def format_stage(module: Module, options: Options, stage: str) -> str:
    if stage in _NATIVE_STAGES:
        parts = cpu.PIPELINE.native_parts(cpu.prepare(module.graph))
        return "\n\n".join(_NATIVE_STAGES[stage](cpu.write_program(part, options)) for part in parts)
    pipeline = target_named(options.target).PIPELINE
    # How many stages have run by then. `ref` has none, so each name shows its graph as it was imported.
    counts = {name: count for count, name in enumerate(["imported", *(PORTABLE | pipeline.stages)])}
    counts |= {"optimised": len(PORTABLE), "expanded": len(pipeline.stages)}
    if stage not in counts:
        raise GraphkilnError(f"unknown stage {stage!r}; choose from {', '.join(counts | _NATIVE_STAGES)}")
    return format_graph(pipeline.prepare(module.graph, count=counts[stage]), origins=True)
