"""The gpu target: Triton kernels, for NVIDIA and AMD. Writing them needs neither Triton nor torch."""

from __future__ import annotations

from dataclasses import replace

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Graph, Module
from graphkiln.passes import expand_composites, optimise
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Executable
from graphkiln.schedule import build_schedule
from graphkiln.schedule.segments import Splitter
from graphkiln.schedule.steps import Schedule
from graphkiln.targets.gpu import kernels
from graphkiln.targets.gpu.conversions import NATIVE_TYPES
from graphkiln.targets.gpu.policy import LOWERINGS

__all__ = ["build", "device_schedules", "kernels"]

_SPLITTER = Splitter(LOWERINGS, NATIVE_TYPES)


def build(module: Module, options: Options) -> Executable:
    try:
        from graphkiln.targets.gpu.device import open_device
        from graphkiln.targets.gpu.executable import GpuExecutable, PartlyOnHost
    except ImportError as error:
        raise GraphkilnError(f"the gpu target needs `pip install 'graphkiln[gpu]'`: {error}") from None
    device = open_device(tf32=options.tf32)

    def on_device(part: Module) -> Executable:
        return GpuExecutable(part, build_schedule(part.graph, LOWERINGS), device)

    module = replace(module, graph=_prepare(module.graph))
    if _SPLITTER.is_native(module.graph):
        return on_device(module)
    mixed = replace(module, graph=_SPLITTER.split(module.graph, on_device))
    return PartlyOnHost(mixed, _SPLITTER.interpreted_operators(module.graph), device)


def device_schedules(module: Module) -> list[Schedule]:
    """What `build` would make kernels of. It needs no device."""
    graph, parts = _prepare(module.graph), []

    def note(part: Module) -> Executable:
        parts.append(build_schedule(part.graph, LOWERINGS))
        return Executable()

    if _SPLITTER.is_native(graph):
        return [build_schedule(graph, LOWERINGS)]
    _SPLITTER.split(graph, note)
    return parts


def _prepare(graph: Graph) -> Graph:
    return expand_composites(optimise(graph), keep=lambda node: type(node.op) in LOWERINGS)
