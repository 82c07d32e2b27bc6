"""Runs the kernels for AVX-512 and VNNI on a CPU that has only AVX2: `pytest --emulate-avx512`.

LLVM splits a wide vector by itself, so only the instructions that kernels call by name are rewritten. Tests
that read assembly, or start another process, fail in this mode.
"""

import functools
from unittest import mock

from graphkiln.ir import DType
from graphkiln.runtime import processor
from graphkiln.targets.cpu.emit import Function, Lanes, Val
from graphkiln.targets.cpu.emit.values import joined
from graphkiln.targets.cpu.isa.machine import MACHINES
from graphkiln.targets.cpu.toolchain import llvm

_PREFIX = "llvm.x86.avx512."
_DOTS = {"vpdpbusd": (DType.UINT8, DType.INT8), "vpdpwssd": (DType.INT16, DType.INT16)}
_HALVES = {"pmaddw": "pmadd.wd", "pmaddubs": "pmadd.ub.sw"}  # AVX2's names, where they differ
_call, _value, _target, _ask_numpy = Function.call, Function.value, llvm._target, processor._ask_numpy


def emulate_avx512():
    """For the rest of the process."""
    has = {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512vnni"}
    mock.patch.object(processor, "_ask_numpy", lambda name: name in has or _ask_numpy(name)).start()
    processor.best_cpu.cache_clear()
    mock.patch.object(llvm, "_target", _narrow_target).start()
    mock.patch.multiple(Function, call=_emulated_call, value=_value_in_any_register).start()


def _narrow_target(machine, system):
    return _target(
        MACHINES["x86-64-v3"] if machine.features > MACHINES["x86-64-v3"].features else machine, system
    )


def _value_in_any_register(f, instruction, dtype, lanes=1):
    if '"=v,0"(' in instruction:
        operand = instruction.partition('"=v,0"(')[2].removesuffix(")")
        instruction = f"freeze {operand}"
    return _value(f, instruction, dtype, lanes)


def _emulated_call(f, callee, *operands, returns=DType.INT64, lanes=1):
    if not (isinstance(callee, str) and callee.startswith(_PREFIX)):
        return _call(f, callee, *operands, returns=returns, lanes=lanes)
    name = callee.removeprefix(_PREFIX).partition(".")[0]
    if name in _DOTS:
        total, *factors = operands
        a, b = (x.bits_as(dtype).to(DType.INT32) for x, dtype in zip(factors, _DOTS[name], strict=True))
        count = a.lanes // lanes
        terms = ((a * b).shuffle(range(first, a.lanes, count)) for first in range(count))
        return functools.reduce(Val.__add__, terms, total)
    if name == "vpermi2var":
        low, index, high = operands
        (table := f.stack(2 * lanes, returns)).store(joined([low, high]))
        return table.gather((index & 2 * lanes - 1).to(DType.INT64), Lanes(lanes))
    halves = (
        [x.shuffle(range(n * x.lanes // 2, (n + 1) * x.lanes // 2)) for x in operands] for n in range(2)
    )
    narrow = f"llvm.x86.avx2.{_HALVES.get(name, name)}"
    return joined([_call(f, narrow, *half, returns=returns, lanes=lanes // 2) for half in halves])
