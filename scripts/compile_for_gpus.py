"""Compiles the kernels of some models for GPUs that need not be present, and reports their shared memory."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from graphkiln.frontends.onnx import read_model
from graphkiln.ir import dims
from graphkiln.targets.gpu import device_schedules
from graphkiln.targets.gpu.compilation import compile_kernel, is_interpreting
from graphkiln.targets.gpu.launches import plan_launches
from graphkiln.targets.gpu.machine import ARCHITECTURES


def sources(schedule, machine, arguments):
    def measure(dim):
        return dims.substitute(dim, dict.fromkeys(dims.symbols_of(dim), arguments.size))

    for launch in plan_launches(schedule, machine).values():
        for tiling in launch.tilings if arguments.every_tiling else [launch.choose(measure)]:
            yield launch.written(tiling, wide=arguments.wide).source


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--arch", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--size", type=int, default=1, help="of every dynamic axis, which picks the tilings")
    parser.add_argument("--every-tiling", action="store_true", help="and so for any sizes")
    parser.add_argument("--wide", action="store_true", help="with the 64-bit offsets of very large tensors")
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--show", action="store_true", help="print the Triton source, and compile nothing")
    arguments = parser.parse_args()
    if is_interpreting() and not arguments.show:
        parser.error("Triton compiles nothing while TRITON_INTERPRET is set")

    kernels = {name: {} for name in arguments.arch}  # each with the first model that uses it
    for model in arguments.models:
        for schedule in device_schedules(read_model(model).lower()):
            for name, found in kernels.items():
                for source in sources(schedule, ARCHITECTURES[name].allowing_tf32(arguments.tf32), arguments):
                    found.setdefault(source, model)
    if arguments.show:
        print(*(source.text for source in kernels[arguments.arch[0]]), sep="\n\n")
        return 0

    failures = Counter()
    for name, found in kernels.items():
        machine, most = ARCHITECTURES[name], 0
        for source, model in found.items():
            try:
                most = max(most, compile_kernel(source, machine).metadata.shared)
            except Exception as error:  # go on, so that one run lists every failure
                failures[name] += 1
                print(f"FAIL {name}, {model}:\n{source.text}\n{error}", flush=True)
        compiled = f"{len(found) - failures[name]} of {len(found)} kernels compiled"
        print(f"{name}: {compiled}, using at most {most} of {machine.shared_bytes} shared bytes", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
