"""The native code that all programs share."""

from __future__ import annotations

from functools import cache

from graphkiln.runtime.image import Image
from graphkiln.targets.cpu.emit import Function, Unit
from graphkiln.targets.cpu.isa.machine import MACHINES, Machine
from graphkiln.targets.cpu.native import bridge, memory, pool
from graphkiln.targets.cpu.toolchain.linker import link
from graphkiln.targets.cpu.toolchain.llvm import compile_object

_EXPORTS = (
    *(pool.parallel, pool.take_seat, pool.spin, memory.reserve),
    *(bridge.attempt, bridge.call, bridge.discard, bridge.poll, bridge.clock),
)


def support_unit(machine: Machine) -> Unit:
    unit = Unit(machine)
    for write in _EXPORTS:
        function = Function(unit)
        write(function)
        unit.define(function, write.__name__, exported=True)
    return unit


@cache
def support_image(architecture: str, system: str) -> Image:
    plainest = next(machine for machine in MACHINES.values() if machine.architecture == architecture)
    return link(compile_object(support_unit(plainest), system))
