"""Hands a unit to LLVM."""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from graphkiln.targets.cpu.emit import Unit
from graphkiln.targets.cpu.isa.machine import Machine


def compile_object(unit: Unit, system: str) -> bytes:
    """A position-independent ELF object."""
    target = _target(unit.machine, system)
    return target.emit_object(_optimised(unit, target))


def compile_assembly(unit: Unit, system: str) -> str:
    target = _target(unit.machine, system)
    return target.emit_assembly(_optimised(unit, target))


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _target(machine: Machine, system: str) -> Any:
    _initialise()
    target = llvm.Target.from_triple(machine.triple(system))
    return target.create_target_machine(
        machine.llvm_cpu, machine.llvm_features, opt=2, reloc="pic", codemodel="small"
    )


def _optimised(unit: Unit, target: Any) -> Any:
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{target.target_data}"\n'
    module = llvm.parse_assembly(header + str(unit), llvm.create_context())
    module.verify()
    builder = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=1))
    _passes().run(module, builder)
    return module


@cache  # llvmlite never frees a pass manager
def _passes() -> Any:
    """Kernels are vectorised and unrolled as they are written, so a few clean-up passes are enough."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes
