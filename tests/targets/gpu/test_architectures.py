"""Compiles for GPUs that are not there. GPU_ARCHITECTURES=all does so for five, and for every tiling."""

import os
import pickle
import subprocess
import sys

import pytest

from graphkiln.targets.gpu import device_schedules
from graphkiln.targets.gpu.launches import plan_launches
from graphkiln.targets.gpu.machine import ARCHITECTURES
from tests.targets.gpu.cases import CASES

IS_THOROUGH = os.environ.get("GPU_ARCHITECTURES") == "all"

# Triton cannot compile in a process that imported it to interpret.
COMPILE = """
import pickle, sys
from graphkiln.targets.gpu.compilation import compile_kernel

machine, sources = pickle.load(sys.stdin.buffer)
for source in sources:
    print(source.text, file=sys.stderr, flush=True)
    kernel = compile_kernel(source, machine)
    code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    assert "cvt.rpi.ftz" not in code, "`ceil` takes the tiniest numbers for 0"
    print(kernel.metadata.shared, any(word in code for word in ("mma.", "v_mfma", "v_wmma")))
"""


def compile_all(machine, sources):
    """For each, its bytes of shared memory and whether it uses the matrix units."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    given = pickle.dumps((machine, sources))
    result = subprocess.run(
        [sys.executable, "-c", COMPILE], input=given, capture_output=True, env=environment
    )
    assert result.returncode == 0, result.stderr.decode().split("@triton.jit")[-1]
    return [(int(size), flag == b"True") for size, flag in map(bytes.split, result.stdout.splitlines())]


def launches(name, machine):
    (schedule,) = device_schedules(CASES[name].module)
    return plan_launches(schedule, machine).values()


@pytest.mark.parametrize("architecture", ARCHITECTURES if IS_THOROUGH else ["sm_90", "gfx942"])
def test_every_kernel_compiles_within_the_shared_memory(architecture):
    machine, sources = ARCHITECTURES[architecture], {}
    for name in CASES:
        for launch in launches(name, machine):
            for tiling in launch.tilings if IS_THOROUGH and "layer" in name else launch.tilings[:1]:
                sources[launch.written(tiling).source] = name
            if IS_THOROUGH or name in ("gather", "convolution"):
                sources[launch.written(launch.tilings[-1], wide=True).source] = name
    results = compile_all(machine, list(sources))
    assert len(results) == len(sources)
    assert max(shared for shared, _ in results) <= machine.shared_bytes
    with_matrix_units = {name for name, (_, uses) in zip(sources.values(), results, strict=True) if uses}
    assert {"float16 layer", "bfloat16 layer", "float16 attention"} <= with_matrix_units
    if machine.backend == "cuda":  # whose matrix units would round float32
        assert not {"float32 layer", "float32 attention", "convolution"} & with_matrix_units
