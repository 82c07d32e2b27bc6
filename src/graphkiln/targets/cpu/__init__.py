"""The cpu target: native code through LLVM."""

from __future__ import annotations

import sys
from dataclasses import replace

from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.ir import Graph, Module
from graphkiln.ops.cache import AppendRows
from graphkiln.passes import quantisation, requantisation, siblings
from graphkiln.passes.pipeline import PORTABLE, Stage, expansion
from graphkiln.passes.skipping import skip_unread_rows
from graphkiln.runtime.abi import Context
from graphkiln.runtime.artifact import Artifact, Growing
from graphkiln.runtime.digests import weights_digest
from graphkiln.runtime.native import NativeExecutable
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Executable
from graphkiln.schedule import build_schedule
from graphkiln.schedule.appending import lower_append_rows
from graphkiln.schedule.pipeline import Pipeline
from graphkiln.schedule.segments import Splitter
from graphkiln.targets.cpu import kernels
from graphkiln.targets.cpu.chains import chain
from graphkiln.targets.cpu.emit.conversions import NATIVE_TYPES
from graphkiln.targets.cpu.isa.machine import MACHINES, machine_for
from graphkiln.targets.cpu.kernels.lowerings import LOWERINGS
from graphkiln.targets.cpu.kernels.writer import Target
from graphkiln.targets.cpu.native.support import support_image
from graphkiln.targets.cpu.program.driver import ProgramWriter
from graphkiln.targets.cpu.program.frame import gather_weights
from graphkiln.targets.cpu.toolchain.linker import link
from graphkiln.targets.cpu.toolchain.llvm import compile_object

__all__ = ["PIPELINE", "build", "build_artifact", "prepare", "prepare_native", "write_program"]

kernels.register_all()
LOWERINGS[AppendRows] = lower_append_rows
PIPELINE = Pipeline(
    {
        **PORTABLE,
        "quantised": Stage(
            [quantisation.RULES, requantisation.RULES, siblings.RULES], quantisation.is_quantised
        ),
        "packed": Stage([skip_unread_rows]),
        "expanded": expansion(keep=lambda node: type(node.op) in LOWERINGS),
    },
    Splitter(LOWERINGS, NATIVE_TYPES),
)
prepare = PIPELINE.prepare


def build(module: Module, options: Options) -> Executable:
    return PIPELINE.build(
        module, lambda part: NativeExecutable(build_artifact(part, options), options.threads)
    )


def prepare_native(module: Module) -> Module:
    """For code that is written out whole, and so can have nothing interpreted."""
    graph = prepare(module.graph)
    if not PIPELINE.splitter.is_native(graph):
        interpreted = ", ".join(PIPELINE.splitter.interpreted_operators(graph)) or "its inputs"
        raise ModelError(f"this model cannot be compiled ahead of time: NumPy must interpret {interpreted}")
    return replace(module, graph=graph)


def write_program(graph: Graph, options: Options, lender: Artifact | None = None) -> ProgramWriter:
    """`graph` is prepared, and all of it is native. This machine need not be able to run the code."""
    if options.target != "cpu":
        raise GraphkilnError(f"only the cpu target has machine code to write, and {options.target} has none")
    if options.chosen_cpu not in MACHINES:
        raise GraphkilnError(f"unknown CPU {options.cpu!r}; choose from {', '.join(MACHINES)}")
    machine = machine_for(options)
    schedule = build_schedule(
        graph, LOWERINGS, Target(machine, options.winograd, options.precision == "fast"), grows=True
    )
    chain(schedule, machine)
    return ProgramWriter(schedule, graph.binds, machine, lender)


def build_artifact(module: Module, options: Options, lender: Artifact | None = None) -> Artifact:
    """It holds no second copy of the weights that `lender` has."""
    program = write_program(module.graph, options, lender)
    layout, schedule = program.layout, program.schedule
    names = dict(zip(schedule.inputs + schedule.outputs, [*module.inputs, *module.outputs], strict=True))
    weights = gather_weights(layout.weight_offsets.items(), layout.weight_bytes)
    return Artifact(
        program=link(compile_object(program.unit, sys.platform)),
        support=support_image(program.unit.machine.architecture, sys.platform),
        weights=weights,
        weights_digest=weights_digest([weights]),
        constants=layout.lendable_constants(),
        lender=lender if layout.borrowed_offsets else None,
        inputs=module.inputs,
        outputs=module.outputs,
        late_blocks=[
            Context.FRAME + layout.growing[x] if x in layout.growing else 0 for x in schedule.outputs
        ],
        context_words=Context.FRAME + layout.length,
        messages=list(program.messages),
        kernels=program.kernels,
        growths=[Growing(names[x.source], names[x.result], x.axis) for x in schedule.growths],
    )
