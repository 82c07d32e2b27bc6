#!/usr/bin/env python3
"""Time each model on 1, 2, 4... cores, and predict its speed-up on more cores than this machine has.

For a prediction, the model is planned for that many threads but runs on one, and every job that would go to
the pool is timed. A job then takes as long as the thread with the most units, plus a fixed cost to start and
end it. What lies between jobs, which includes the cost of timing them, stays as it is. This takes a job's
units to be equal, and leaves out the bandwidth of memory and of shared caches, so it is too high for a model
that waits for its weights.
"""

from __future__ import annotations

import argparse
import ctypes
import math
import statistics
import sys
import time
import timeit
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

from casefiles import Arrays, model_folders, read_cases
from measuring import in_turns

import graphkiln
from graphkiln.runtime.abi import Context, Job
from graphkiln.runtime.artifact import Artifact
from graphkiln.runtime.native import NativeExecutable, _Bound
from graphkiln.runtime.topology import usable_cores
from graphkiln.targets.cpu.kernels.writer import ARGUMENT_WORDS
from graphkiln.targets.cpu.program.launch import Header

PREDICTED = (2, 16, 64)
JUDGED = 16  # the number of cores for which the limiting kernels are listed
HANDOVER_SECONDS = 0.5e-6  # assumed, for each job and each doubling of its threads
SERIAL = "(on the caller alone)"

WORD = ctypes.c_int64
KERNEL = ctypes.PYFUNCTYPE(WORD, *[WORD] * 6)
PARALLEL = ctypes.CFUNCTYPE(WORD, WORD, ctypes.POINTER(WORD), WORD)


class Stretch(NamedTuple):
    """A part of a run on one core."""

    kernel: str
    units: int
    threads: int  # that it would be shared among
    seconds: float

    @property
    def predicted(self) -> float:
        busiest = math.ceil(self.units / self.threads) / self.units
        return self.seconds * busiest + HANDOVER_SECONDS * math.log2(self.threads)


class Probe:
    """Stands in for the pool: it runs each job on the caller's thread, and times it."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        self._kernels, self._bound = artifact.kernels, _Bound(artifact, threads)
        self._callback, self._is_in_job = PARALLEL(self._run_job), False
        self._bound._words[Context.PARALLEL] = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._stretches: list[Stretch] = []
        self._serial = self._resumed = 0.0

    def run(self, inputs: Arrays) -> list[Stretch]:
        self._stretches, self._serial, self._resumed = [], 0.0, time.thread_time()
        self._bound.run(inputs)
        return [*self._stretches, Stretch(SERIAL, 1, 1, self._serial + time.thread_time() - self._resumed)]

    def _run_job(self, pool: int, job: ctypes._Pointer[WORD], scratch: int) -> int:
        paused, units = time.thread_time(), job[Job.UNITS]
        fields = (job[field] for field in (Job.CONTEXT, Job.FRAME, Job.TABLE))
        run = partial(KERNEL(job[Job.KERNEL]), *fields, 0, units, scratch)
        if self._is_in_job:
            return run()
        self._serial += paused - self._resumed
        self._is_in_job, start = True, time.thread_time()
        run()
        self._is_in_job, seconds = False, time.thread_time() - start
        self._stretches.append(Stretch(self._name(job[Job.TABLE]), units, job[Job.THREADS], seconds))
        self._resumed = time.thread_time()
        return 0

    def _name(self, table: int) -> str:
        """A kernel's number is the last word of that entry in the header before its table."""
        number = WORD.from_address(table - 8 * ((Header.ARGUMENTS - Header.NUMBER - 1) * ARGUMENT_WORDS + 1))
        kernel = self._kernels[number.value]
        inner = self._kernels[number.value - kernel.parts : number.value]
        return f"{kernel.kind} of {'+'.join(sorted({x.kind for x in inner}))}" if inner else kernel.kind


def quickest_stretches(artifact: Artifact, inputs: Arrays, threads: int, runs: int) -> list[Stretch]:
    probe = Probe(artifact, threads)
    same = zip(*(probe.run(inputs) for _ in range(runs)), strict=True)
    return [min(stretches, key=lambda stretch: stretch.seconds) for stretches in same]


def predicted_speed_up(stretches: list[Stretch]) -> float:
    return sum(x.seconds for x in stretches) / sum(x.predicted for x in stretches)


def print_limits(stretches: list[Stretch], shown: int) -> None:
    """The kernels that take longest beyond an even split, grouped by their kind and their units."""
    lost, counts = Counter[tuple[str, int, int]](), Counter[tuple[str, int, int]]()
    for stretch in stretches:
        lost[stretch[:3]] += stretch.predicted - stretch.seconds / JUDGED
        counts[stretch[:3]] += 1
    total = sum(stretch.predicted for stretch in stretches)
    for (kernel, units, threads), seconds in lost.most_common(shown):
        if seconds >= total / 50:
            jobs = f": {counts[kernel, units, threads]} jobs of {units} units on {threads} threads"
            where = kernel + jobs * (threads > 1)
            print(f"    {seconds / total:4.0%} of the time on {JUDGED} is lost in {where}")


def measured_speed_ups(artifact: Artifact, inputs: Arrays, cores: list[int], rounds: int) -> list[float]:
    """Over the first number of cores. They take turns, and each one's best round counts."""
    runs = [partial(NativeExecutable(artifact, threads).run, inputs) for threads in cores]
    repeats = max(3, int(0.2 / min(timeit.repeat(runs[0], number=1, repeat=2))))
    medians = in_turns(
        runs, lambda run: statistics.median(timeit.repeat(run, number=1, repeat=repeats)), rounds
    )
    best = list(map(min, medians))
    return [best[0] / seconds for seconds in best[1:]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("roots", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--limits", type=int, default=4, help="how many limiting kernels to list")
    parser.add_argument("--predict-only", action="store_true", help="for a machine that is busy")
    args = parser.parse_args()
    cores = [] if args.predict_only else [1 << power for power in range(usable_cores().bit_length())]
    headings = [*(f"measured {n}" for n in cores[1:]), *(f"predicted {n}" for n in PREDICTED)]
    print(f"{'speed-up':18}" + "".join(f"{heading:>14}" for heading in headings))
    for folder in (folder for root in args.roots for folder in model_folders(root)):
        program, inputs = graphkiln.compile(folder / "model.onnx"), dict(next(read_cases(folder)).inputs)
        code, inputs = program._dispatch(inputs, lambda code, arrays: code.run(arrays) and (code, arrays))
        if not isinstance(code, NativeExecutable):
            print(f"{folder.name:18}has fallbacks")
            continue
        measured = measured_speed_ups(code.artifact, inputs, cores, args.rounds) if cores else []
        stretches = {n: quickest_stretches(code.artifact, inputs, n, args.rounds) for n in PREDICTED}
        figures = [*measured, *map(predicted_speed_up, stretches.values())]
        print(f"{folder.name:18}" + "".join(f"{figure:14.2f}" for figure in figures), flush=True)
        print_limits(stretches[JUDGED], args.limits)
    return 0


if __name__ == "__main__":
    sys.exit(main())
