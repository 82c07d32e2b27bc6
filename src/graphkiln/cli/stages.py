"""A model part of the way through the cpu target."""

from __future__ import annotations

import sys

from graphkiln.cli.compile import options_for_any_cpu
from graphkiln.cli.subject import Subject
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.onnx import read_model
from graphkiln.ir import Graph, Module
from graphkiln.ir.printer import format_graph
from graphkiln.passes import apply_rules
from graphkiln.passes.pipeline import SWEEPS
from graphkiln.runtime.program import Executable
from graphkiln.schedule.printer import format_schedule
from graphkiln.targets import cpu
from graphkiln.targets.cpu.program.driver import ProgramWriter
from graphkiln.targets.cpu.toolchain.llvm import compile_assembly

_SWEEPS_DONE = {
    "imported": 0,
    **{f"sweep-{count}": count for count in range(1, len(SWEEPS) + 1)},
    "optimised": len(SWEEPS),
}
_NATIVE_STAGES = {
    "schedule": lambda program: format_schedule(program.schedule),
    "llvm": lambda program: str(program.unit),
    "assembly": lambda program: compile_assembly(program.unit, sys.platform),
}


def format_stage(subject: Subject, stage: str) -> str:
    if stage not in (stages := [*_SWEEPS_DONE, "expanded", *_NATIVE_STAGES]):
        raise GraphkilnError(f"unknown stage {stage!r}; choose from {', '.join(stages)}")
    graph = read_model(subject.onnx_path, subject.shapes).lower().graph
    if stage in _NATIVE_STAGES:
        return "\n\n".join(map(_NATIVE_STAGES[stage], native_parts(cpu.prepare(graph), subject)))
    for rules in SWEEPS[: _SWEEPS_DONE.get(stage, 0)]:
        graph = apply_rules(graph, rules)
    return format_graph(cpu.prepare(graph) if stage == "expanded" else graph, origins=True)


def native_parts(prepared: Graph, subject: Subject) -> list[ProgramWriter]:
    """There are several if NumPy interprets some operators in between."""
    options = options_for_any_cpu(subject)
    if cpu.segments.is_native(prepared):
        return [cpu.write_program(prepared, options)]
    parts = []

    def collect(part: Module) -> Executable:
        parts.append(cpu.write_program(part.graph, options))
        return Executable()

    cpu.segments.split(prepared, collect)
    return parts
