"""The cpu target: native code through LLVM."""

from __future__ import annotations

import sys
from dataclasses import replace

from graphkiln.errors import ModelError
from graphkiln.ir import Graph, Module
from graphkiln.passes import apply_rules, expand_composites, optimise, quantisation, requantisation
from graphkiln.runtime.abi import Context
from graphkiln.runtime.artifact import Artifact
from graphkiln.runtime.native import NativeExecutable
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Executable
from graphkiln.schedule import build_schedule
from graphkiln.schedule.interpreted import Interpreted
from graphkiln.schedule.segments import Splitter
from graphkiln.targets.cpu import kernels
from graphkiln.targets.cpu.chains import chain
from graphkiln.targets.cpu.emit.conversions import NATIVE_TYPES
from graphkiln.targets.cpu.isa.machine import machine_for
from graphkiln.targets.cpu.kernels.lowerings import LOWERINGS
from graphkiln.targets.cpu.kernels.writer import Target
from graphkiln.targets.cpu.native.support import support_image
from graphkiln.targets.cpu.program.driver import ProgramWriter
from graphkiln.targets.cpu.program.frame import gather_weights
from graphkiln.targets.cpu.toolchain.linker import link
from graphkiln.targets.cpu.toolchain.llvm import compile_object

__all__ = ["build", "build_artifact", "prepare", "prepare_native", "segments", "write_program"]

kernels.register_all()
segments = Splitter(LOWERINGS, NATIVE_TYPES)


def build(module: Module, options: Options) -> Executable:
    def native(part: Module) -> Executable:
        return NativeExecutable(build_artifact(part, options), options.threads)

    module = replace(module, graph=prepare(module.graph))
    if segments.is_native(module.graph):
        return native(module)
    mixed = replace(module, graph=segments.split(module.graph, native))
    return Interpreted(mixed, segments.interpreted_operators(module.graph))


def prepare(graph: Graph) -> Graph:
    graph = optimise(graph)
    if quantisation.is_quantised(graph):
        graph = apply_rules(apply_rules(graph, quantisation.RULES), requantisation.RULES)
    return expand_composites(graph, keep=lambda node: type(node.op) in LOWERINGS)


def prepare_native(module: Module) -> Module:
    """For code that is written out whole, and so can have nothing interpreted."""
    graph = prepare(module.graph)
    if not segments.is_native(graph):
        interpreted = ", ".join(segments.interpreted_operators(graph)) or "its inputs"
        raise ModelError(f"this model cannot be compiled ahead of time: NumPy must interpret {interpreted}")
    return replace(module, graph=graph)


def write_program(graph: Graph, options: Options) -> ProgramWriter:
    """`graph` is prepared, and all of it is native."""
    machine = machine_for(options)
    schedule = build_schedule(graph, LOWERINGS, Target(machine, options.winograd))
    chain(schedule, machine)
    return ProgramWriter(schedule, graph.binds, machine)


def build_artifact(module: Module, options: Options) -> Artifact:
    program = write_program(module.graph, options)
    layout = program.layout
    return Artifact(
        program=link(compile_object(program.unit, sys.platform)),
        support=support_image(program.unit.machine.architecture, sys.platform),
        weights=gather_weights(layout.weight_offsets.items(), layout.weight_bytes),
        inputs=module.inputs,
        outputs=module.outputs,
        late_outputs=[buffer in layout.growing for buffer in program.schedule.outputs],
        context_words=Context.FRAME + layout.length,
        messages=list(program.messages),
        kernels=program.kernels,
    )
