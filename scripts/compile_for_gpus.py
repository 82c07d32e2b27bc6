"""Compiles the kernels of some models for GPUs that need not be present, and reports what each takes.

A kernel falls short if it does not compile, if it spills, if it is a product of 64 or more rows of narrow
numbers with no matrix instruction, or if it has over a million weights and too few programs.
"""

import argparse
import math
import random
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphkiln.errors import NeedsExample
from graphkiln.frontends.onnx import read_model
from graphkiln.ir import Symbol, dims
from graphkiln.schedule.growth import IN_PLACE, ROOM
from graphkiln.targets.gpu import device_schedules
from graphkiln.targets.gpu.compilation import compile_kernel, is_interpreting
from graphkiln.targets.gpu.kernels.product import Extent
from graphkiln.targets.gpu.launches import Launch, plan_launches, with_parts
from graphkiln.targets.gpu.machine import ARCHITECTURES
from graphkiln.targets.gpu.policy import Measure, Tiling
from graphkiln.targets.gpu.resources import resources_of

MANY_ROWS, MANY_WEIGHTS = 64, 10**6
ENOUGH_PROGRAMS = ARCHITECTURES["sm_90"].processors  # on a larger GPU, more parts would be too short to pay
ROW = "{:8} {:20} {:16} {:>15} {:>9} {:>9} {:>6} {:>7}  {:7} {}"


class Use(NamedTuple):
    """One kernel of a launch, at some sizes."""

    model: str
    launch: Launch
    tiling: Tiling
    number: int  # 1 for the kernel that joins parts
    measure: Measure
    wide: bool

    @property
    def written(self):
        return self.launch.code(self.tiling, wide=self.wide).kernels[self.number]

    @property
    def programs(self):
        return with_parts(self.measure, self.tiling)(self.written.programs)

    @property
    def tile(self):
        sides, parts = self.tiling[:3], self.tiling.parts
        is_tiled = self.number == 0 and math.prod(sides) > 1
        return "x".join(map(str, sides)) + f"/{parts}" * (parts > 1) if is_tiled else ""

    @property
    def product(self):
        """Its sizes, if it is a product in the tiling that a run would start from."""
        is_product = self.written.source.name == "product" and self.tiling == self.launch.choose(self.measure)
        return Extent.of(self.launch.step, self.measure) if is_product else None

    @property
    def needs_matrix_units(self):
        has_many_rows = self.product and self.product.rows >= MANY_ROWS
        return has_many_rows and all(x.dtype.bits <= 16 for x in self.launch.step.operands[:2])

    def is_too_narrow(self, machine):
        is_large = self.product and self.product.depth * self.product.columns > MANY_WEIGHTS
        return bool(is_large) and self.programs < min(machine.processors, ENOUGH_PROGRAMS)


def read(path, default):
    """The model, and a measure for each `case_*.npz` beside it, whose arrays `in:NAME` are its inputs."""

    def measure_for(inputs):
        pairs = (zip(x.shape, inputs[x.name].shape, strict=True) for x in module.graph.inputs if inputs)
        sizes = {dim.name: size for pair in pairs for dim, size in pair if isinstance(dim, Symbol)}
        sizes |= {IN_PLACE.name: 0, ROOM.name: 0}
        return lambda dim: dims.substitute(dim, {x: sizes.get(x.name, default) for x in dims.symbols_of(dim)})

    files = map(np.load, sorted(path.parent.glob("case_*.npz")))
    cases = [{key[3:]: file[key] for key in file if key.startswith("in:")} for file in files]
    source = read_model(path)
    try:
        module = source.lower()
    except NeedsExample:
        if not cases:
            raise
        module, cases = source.lower(cases[0]), cases[:1]
    return module, [measure_for(inputs) for inputs in cases or [{}]]


def uses(model, launch, measure, arguments):
    for tiling in [launch.choose(measure), *(launch.tilings if arguments.every_tiling else ())]:
        for number in range(len(launch.code(tiling).kernels)):
            if (use := Use(model, launch, tiling, number, measure, arguments.wide)).programs > 0:
                yield use


def collect(arguments):
    """For each architecture, the uses of each distinct kernel."""
    kernels = {name: {} for name in arguments.arch}
    found = (sorted(x.rglob("model.onnx")) if x.is_dir() else [x] for x in arguments.models)
    for path in (path for paths in found for path in paths):
        module, sizes = read(path, arguments.size)
        name = path.parent.name if path.stem == "model" else path.stem
        for architecture, by_source in kernels.items():
            machine = ARCHITECTURES[architecture].allowing_tf32(arguments.tf32)
            for schedule in device_schedules(module, machine):
                for launch in plan_launches(schedule, machine).values():
                    for use in (x for measure in sizes for x in uses(name, launch, measure, arguments)):
                        by_source.setdefault(use.written.source, []).append(use)
    return kernels


def sample(by_source, count):
    """The same ones each time. Every kind of kernel and tile has a turn before any has another."""
    kinds = {}
    for source in random.Random(0).sample(list(by_source), len(by_source)):
        kinds.setdefault((source.name, by_source[source][0].tile.partition("/")[0]), []).append(source)
    turns = {source: turn for sources in kinds.values() for turn, source in enumerate(sources)}
    return set(sorted(turns, key=turns.get)[:count])


def report(architecture, all_uses, *, compiles):
    """Prints a kernel's row, if it is compiled or falls short. Gives whether it falls short."""
    machine = ARCHITECTURES[architecture]
    use = min(all_uses, key=lambda use: (not use.is_too_narrow(machine), use.programs))
    figures, problems = [""] * 4, ["too few programs"] * use.is_too_narrow(machine)

    def take(source):
        return resources_of(compile_kernel(source, machine))

    if compiles:
        try:
            if use.number == 0:
                use = use._replace(tiling=use.launch.fitted(use.tiling, lambda source: take(source).spills))
            taken = take(use.written.source)
        except Exception as error:  # go on, so that one run lists every failure
            problems.append(f"does not compile:\n{use.written.source.text}\n{error}")
        else:
            figures = *taken[:3], taken.matrix_instruction or "-"
            problems += ["spills"] * (taken.spills > 0)
            if not taken.matrix_instruction and any(x.needs_matrix_units for x in all_uses):
                problems.append("no matrix instruction")
    if compiles or problems:
        note = f"SHORT: {', '.join(problems)}" if problems else ""
        cells = architecture, use.model, use.written.source.name, use.tile, use.programs, *figures, note
        print(ROW.format(*cells).rstrip(), flush=True)
    return bool(problems)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files, or folders to search for model.onnx")
    parser.add_argument("--arch", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--size", type=int, default=128, help="of each open axis that no case_*.npz gives")
    parser.add_argument("--sample", type=int, help="compile only so many kernels for each architecture")
    parser.add_argument("--every-tiling", action="store_true", help="and so for any sizes")
    parser.add_argument("--wide", action="store_true", help="with the 64-bit offsets of very large tensors")
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--show", action="store_true", help="print the Triton source, and compile nothing")
    arguments = parser.parse_args()
    if is_interpreting() and not arguments.show:
        parser.error("Triton compiles nothing while TRITON_INTERPRET is set")

    kernels = collect(arguments)
    if arguments.show:
        print(*(source.text for source in kernels[arguments.arch[0]]), sep="\n\n")
        return 0
    headings = "GPU", "model", "kernel", "tile/parts", "programs", "registers", "spills", "shared", "matrix"
    print(ROW.format(*headings, "").rstrip())
    summaries, total = [], 0
    for name, by_source in kernels.items():
        picked = sample(by_source, arguments.sample)
        short = sum(report(name, x, compiles=source in picked) for source, x in by_source.items())
        summaries.append(f"{name}: {len(by_source)} kernels, {len(picked)} compiled, {short} fall short")
        total += short
    print(*summaries, sep="\n")
    return 1 if total else 0


if __name__ == "__main__":
    sys.exit(main())
