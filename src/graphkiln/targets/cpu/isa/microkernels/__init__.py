"""The matrix instructions, a file to each. Importing a file registers what it offers."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.isa.microkernel import OFFERS, Microkernel, Operands


def cheapest(machine: Machine, operands: Operands) -> Microkernel | None:
    _register_all()
    offered = filter(None, (offer(machine, operands) for offer in OFFERS))
    return min(offered, key=lambda microkernel: microkernel.cost, default=None)


@cache
def _register_all() -> None:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
