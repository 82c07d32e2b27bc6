"""The gpu target: Triton kernels, for NVIDIA and AMD. Writing them needs neither Triton nor torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Graph, Module
from graphkiln.passes import quantisation
from graphkiln.passes.pipeline import PORTABLE, Stage, expansion
from graphkiln.passes.tables import tabulate
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Executable, Tensors
from graphkiln.schedule import build_schedule
from graphkiln.schedule.pipeline import Pipeline
from graphkiln.schedule.segments import Splitter
from graphkiln.schedule.steps import Schedule
from graphkiln.targets.gpu import kernels, signed_bytes
from graphkiln.targets.gpu.conversions import NATIVE_TYPES
from graphkiln.targets.gpu.float8 import for_matrix_units
from graphkiln.targets.gpu.machine import INTERPRETER, Machine
from graphkiln.targets.gpu.policy import LOWERINGS

__all__ = ["PIPELINE", "build", "describe_device", "device_schedules", "kernels", "sent"]

# Not the cpu target's tables of byte functions: a run would wait to hear whether an index was in range.
_QUANTISED = [rule for rule in quantisation.RULES if rule is not tabulate]
PIPELINE = Pipeline(
    {
        **PORTABLE,
        "quantised": Stage([_QUANTISED], quantisation.is_quantised),
        "signed": Stage([signed_bytes.RULES], signed_bytes.has_byte_products),
        "expanded": expansion(keep=lambda node: type(node.op) in LOWERINGS),
    },
    Splitter(LOWERINGS, NATIVE_TYPES),
)


def build(module: Module, options: Options) -> Executable:
    with _needing_the_extra():
        from graphkiln.targets.gpu.device import open_device
        from graphkiln.targets.gpu.executable import GpuExecutable, PartlyOnHost
    device = open_device(tf32=options.tf32 or options.precision == "fast")

    def on_device(part: Module) -> Executable:
        return GpuExecutable(part, _schedule(part.graph, device.machine), device, tune=options.tune)

    return PIPELINE.build(module, on_device, partial(PartlyOnHost, device=device))


def _schedule(graph: Graph, machine: Machine) -> Schedule:
    return build_schedule(for_matrix_units(graph, machine), LOWERINGS, grows=True)


def sent(tensors: Tensors) -> Tensors:
    """On the GPU that `build` would use."""
    with _needing_the_extra():
        from graphkiln.targets.gpu.device import open_device
    return dict(zip(tensors, map(open_device(tf32=False).sent, tensors.values()), strict=True))


def describe_device() -> str:
    """The GPU that `build` would use. If there is none, the error says why."""
    with _needing_the_extra():
        from graphkiln.targets.gpu.device import open_device
    return open_device(tf32=False).description


@contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError) as error:  # torch raises the second if a library of its own is missing
        raise GraphkilnError(f"the gpu target needs `pip install 'graphkiln[gpu]'`: {error}") from None


def device_schedules(module: Module, machine: Machine = INTERPRETER) -> list[Schedule]:
    """What `build` would make kernels of. It needs no device."""
    return [_schedule(graph, machine) for graph in PIPELINE.native_parts(PIPELINE.prepare(module.graph))]
