"""Hands a kernel's source to Triton: to compile for any GPU, present or not, or to interpret."""

from __future__ import annotations

import dataclasses
import hashlib
import linecache
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from graphkiln.errors import GraphkilnError
from graphkiln.ir import DType
from graphkiln.targets.gpu.conversions import memory_type
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.writer import KernelSource

MAX_KERNELS = 4096  # that a process keeps ready


def is_interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def compile_kernel(source: KernelSource, machine: Machine) -> Any:
    """Nothing is specialised on an argument's value, so no size calls for compiling again."""
    signature = {x.name: "*" * x.is_pointer + _type_code(x.dtype) for x in source.parameters}
    divisors = {
        (at,): [["tt.divisibility", x.divisor]] for at, x in enumerate(source.parameters) if x.divisor > 1
    }
    target = GPUTarget(machine.backend, machine.architecture, machine.warp_size)
    function = ASTSource(_define(source, libdevice), signature, {}, divisors)
    options = {
        "num_warps": source.warps,
        "enable_fp_fusion": source.contracts,
        "enable_reflect_ftz": False,  # or NVIDIA's `log`, `ceil` and others take the tiniest numbers for 0
    }
    for stages in range(machine.stages, 0, -1):
        kernel = triton.compile(function, target, options | {"num_stages": stages})
        if kernel.metadata.shared <= machine.shared_bytes:
            return kernel
    raise GraphkilnError(
        f"the kernel {source.name} needs {kernel.metadata.shared} bytes of shared memory, "
        f"and this GPU has {machine.shared_bytes}"
    )


@lru_cache(MAX_KERNELS)
def interpreted_kernel(source: KernelSource) -> Any:
    from triton.runtime.interpreter import interpreter_builder as builder

    # It spends most of its time on tests for overflow, and looks at their results only when debugging.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    return _define(source, _NumpyLibrary())


def _define(source: KernelSource, library: Any) -> Any:
    """Triton reads a function's text through `inspect`, which looks in `linecache`."""
    name = f"graphkiln_{hashlib.sha256(source.text.encode()).hexdigest()[:16]}"
    file = f"<{name}>"
    linecache.cache[file] = len(source.text), None, source.text.splitlines(keepends=True), file
    namespace = {"__name__": name, "triton": triton, "tl": tl, "libdevice": library}
    exec(compile(source.text, file, "exec"), namespace)
    return namespace[source.name]


def _type_code(dtype: DType) -> str:
    dtype = memory_type(dtype)
    prefix = "bf" if dtype is DType.BFLOAT16 else {"float": "fp", "signed": "i", "unsigned": "u"}[dtype.kind]
    return f"{prefix}{dtype.bits}"


class _NumpyLibrary:
    """The interpreter cannot call a vendor's maths library. NumPy's functions have the same names."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(np, name)

        def call(*operands: Any) -> Any:
            first, *_ = operands = tl.broadcast(*operands) if len(operands) == 2 else operands
            data = function(*(operand.handle.data for operand in operands))
            return tl.tensor(type(first.handle)(data, first.handle.dtype), first.type)

        return call
