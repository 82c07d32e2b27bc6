"""Given an architecture and the names of some cases, pickles what each of their kernels takes."""

import os
import pickle
import sys
from functools import cache

from graphkiln.ir import dims
from graphkiln.targets.gpu import device_schedules
from graphkiln.targets.gpu.compilation import compile_kernel
from graphkiln.targets.gpu.launches import plan_launches
from graphkiln.targets.gpu.machine import ARCHITECTURES, Machine
from graphkiln.targets.gpu.resources import resources_of
from tests.targets.gpu.cases import CASES, SPLIT_CASES

IS_THOROUGH = os.environ.get("GPU_ARCHITECTURES") == "all"
MACHINES = ARCHITECTURES | {"sm_89": Machine("cuda", 89, 32, 99 << 10, 128)}
IN_A_DECODER = "gather", "banded attention", "long float16 attention", "rows added to a cache"


@cache
def take(source, machine):
    print(source.text, file=sys.stderr, flush=True)
    kernel = compile_kernel(source, machine)
    ptx = kernel.asm.get("ptx", "")
    assert "cvt.rpi.ftz" not in ptx, "`ceil` takes the tiniest numbers for 0"
    assert "cvt.rz.f16" not in ptx, "a number is rounded twice on its way to float8"
    return resources_of(kernel)


def codes(name, launch, machine, symbols):
    if name in SPLIT_CASES and launch.can_split:
        tilings = [launch.tilings[-1]._replace(parts=2)]
    else:
        tilings = (
            launch.tilings if IS_THOROUGH and ("layer" in name or "attention" in name) else launch.tilings[:1]
        )
    for tiling in tilings:
        yield launch.code(launch.fitted(tiling, lambda source: take(source, machine).spills))
    if name in IN_A_DECODER:
        yield launch.code(tilings[-1], varying=symbols)
    if IS_THOROUGH or name in ("gather", "convolution"):
        yield launch.code(launch.tilings[-1], wide=True)


def main(architecture, *names):
    machine, taken = MACHINES[architecture], []
    for name in names:
        (schedule,) = device_schedules((CASES | SPLIT_CASES)[name].module, machine)
        symbols = frozenset(
            x for buffer in schedule.inputs for dim in buffer.shape for x in dims.symbols_of(dim)
        )
        for launch in plan_launches(schedule, machine).values():
            kernels = (kernel for code in codes(name, launch, machine, symbols) for kernel in code.kernels)
            taken += [(name, take(kernel.source, machine)) for kernel in kernels]
    pickle.dump(taken, sys.stdout.buffer)


if __name__ == "__main__":
    main(*sys.argv[1:])
