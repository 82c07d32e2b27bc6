"""Hands a unit to LLVM."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from graphkiln.targets.cpu.emit import Unit
from graphkiln.targets.cpu.isa.machine import Machine

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def compile_object(unit: Unit, system: str) -> bytes:
    """A position-independent ELF object."""
    return compile_text(str(unit), unit.machine, system)


def compile_text(text: str, machine: Machine, system: str) -> bytes:
    """Several threads may be in it at once."""
    target = _target(machine, system)
    return _emit_object(target, _optimised(text, target))


def _emit_object(target: Any, module: Any) -> bytes:
    """As `target.emit_object`, without llvmlite's one lock: this module has a context of its own."""
    emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    if not hasattr(emit, "_cfn"):
        return target.emit_object(module)
    with ffi.OutputString() as problem:
        if not (memory := emit._cfn(target, module, 1, problem)):
            raise RuntimeError(str(problem))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(memory), ffi.lib.LLVMPY_GetBufferSize(memory))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(memory)


def compile_assembly(unit: Unit, system: str) -> str:
    target = _target(unit.machine, system)
    return target.emit_assembly(_optimised(str(unit), target))


def _target(machine: Machine, system: str) -> Any:
    target = llvm.Target.from_triple(machine.triple(system))
    return target.create_target_machine(
        machine.llvm_cpu, machine.llvm_features, opt=2, reloc="pic", codemodel="small"
    )


def _optimised(text: str, target: Any) -> Any:
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{target.target_data}"\n'
    module = llvm.parse_assembly(header + text, llvm.create_context())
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
