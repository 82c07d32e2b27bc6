"""What a compiled kernel takes of a GPU, read from its code. It needs no device."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

_MATRIX_INSTRUCTION = re.compile(r"\b(wgmma(?=\.mma_async)|mma(?=\.sync)|v_mfma|v_wmma)")


class Resources(NamedTuple):
    registers: int  # of each thread
    spills: int  # registers of each thread that are kept in memory
    shared_bytes: int
    matrix_instruction: str | None


def resources_of(kernel: Any) -> Resources:
    is_nvidia = "ptx" in kernel.asm
    code = kernel.asm["ptx" if is_nvidia else "amdgcn"]
    if is_nvidia:
        usage = _nvidia_usage(kernel.asm["cubin"])
        # The stack also holds the arrays that a function such as `sin` declares, each aligned.
        declared = sum(-(-int(size) // 8) * 8 for size in re.findall(r"__local_depot\d+\[(\d+)\]", code))
        registers, spills = _number("REG", usage), max(_number("STACK", usage) - declared, 0) // 4
    else:
        registers, spills = _number("vgpr_count", code), _number("vgpr_spill_count", code)
    instruction = min(_MATRIX_INSTRUCTION.findall(code), default=None)
    return Resources(registers, spills, kernel.metadata.shared, instruction)


def _nvidia_usage(binary: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _number(name: str, text: str) -> int:
    return max(map(int, re.findall(rf"\b{name}: *(\d+)", text)))
