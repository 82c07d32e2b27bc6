"""The cpu target: native code through LLVM."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace

from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.ir import Array, Graph, Module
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
from graphkiln.runtime.spool import Spool
from graphkiln.runtime.topology import usable_cores
from graphkiln.schedule import build_schedule
from graphkiln.schedule.appending import lower_append_rows
from graphkiln.schedule.pipeline import Pipeline
from graphkiln.schedule.segments import Splitter
from graphkiln.support.threads import Crew
from graphkiln.targets.cpu import kernels
from graphkiln.targets.cpu.chains import chain
from graphkiln.targets.cpu.emit import Unit
from graphkiln.targets.cpu.emit.conversions import NATIVE_TYPES
from graphkiln.targets.cpu.isa.machine import MACHINES, machine_for
from graphkiln.targets.cpu.kernels.lowerings import LOWERINGS
from graphkiln.targets.cpu.kernels.matmul.floats import opening_products
from graphkiln.targets.cpu.kernels.writer import Target
from graphkiln.targets.cpu.native.support import support_image
from graphkiln.targets.cpu.program.driver import ProgramWriter
from graphkiln.targets.cpu.program.frame import Frame
from graphkiln.targets.cpu.program.weights import gather_weights, spool_weights
from graphkiln.targets.cpu.toolchain.batches import Batches

__all__ = ["PIPELINE", "build", "build_artifact", "prepare", "prepare_native", "write_program"]

_MOST_THREADS = 8  # that compile; more would only wait for the one that writes the kernels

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


def write_program(
    graph: Graph,
    options: Options,
    lender: Artifact | None = None,
    on_define: Callable[[Unit], None] = lambda unit: None,
) -> ProgramWriter:
    """`graph` is prepared, and all of it is native. This machine need not be able to run the code."""
    if options.target != "cpu":
        raise GraphkilnError(f"only the cpu target has machine code to write, and {options.target} has none")
    if options.chosen_cpu not in MACHINES:
        raise GraphkilnError(f"unknown CPU {options.cpu!r}; choose from {', '.join(MACHINES)}")
    machine = machine_for(options)
    is_fast = options.precision == "fast"
    target = Target(machine, options.winograd, is_fast, opening_products(graph) if is_fast else ())
    schedule = build_schedule(graph, LOWERINGS, target, grows=True)
    chain(schedule, machine)
    return ProgramWriter(schedule, graph.binds, Unit(machine, on_define), lender)


def build_artifact(
    module: Module, options: Options, lender: Artifact | None = None, spool: Spool | None = None
) -> Artifact:
    """It holds no second copy of the weights that `lender` has. The rest go into `spool` while LLVM works."""
    with Crew(min(options.threads or _MOST_THREADS, _MOST_THREADS, usable_cores())) as crew:
        batches = Batches(sys.platform, crew)
        program = write_program(module.graph, options, lender, batches.notice)
        batches.finish(program.unit)
        layout, schedule = program.layout, program.schedule
        weights, digest = _weights(layout, spool)
        support = support_image(program.unit.machine.architecture, sys.platform)
        image = batches.image()
    names = dict(zip(schedule.inputs + schedule.outputs, [*module.inputs, *module.outputs], strict=True))
    return Artifact(
        program=image,
        support=support,
        weights=weights,
        weights_digest=digest,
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


def _weights(layout: Frame, spool: Spool | None) -> tuple[Array, str]:
    if spool and (spooled := spool_weights(layout.weight_offsets.items(), layout.weight_bytes, spool)):
        return spooled
    weights = gather_weights(layout.weight_offsets.items(), layout.weight_bytes)
    return weights, weights_digest(weights.data)
