#!/usr/bin/env python3
"""Check that ten times the batch, the sequence or the image area costs what it should. Linux only.

Time should grow as the arithmetic does, and memory as the tensors do: ten times. Memory is what the first
run adds to a process, mapped weights apart. Each figure is growth over prediction, and 1.5 is the limit.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from measuring import in_turns, status_mib
from numpy.random import default_rng  # NumPy would load it lazily, and its memory would count

import graphkiln

LIMIT = 1.5
GROWTH = 10
CASES = [  # model, what grows, and the dynamic axes before and after
    ("resnet50", "batch", {"batch": 2}, {"batch": 20}),
    ("mobilenet_v2", "batch", {"batch": 2}, {"batch": 20}),
    ("ranker_batch", "batch", {"batch": 20_000}, {"batch": 200_000}),
    ("minilm", "batch", {"batch_size": 4, "sequence_length": 64}, {"batch_size": 40}),
    ("minilm", "sequence", {"batch_size": 4, "sequence_length": 50}, {"sequence_length": 500}),
    ("gru_tagger", "sequence", {"batch": 1, "sequence": 1000}, {"sequence": 10_000}),
    ("unet", "area", {"batch": 1, "height": 128, "width": 128}, {"height": 320, "width": 512}),
]


def inputs_for(program: graphkiln.Program, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    rng, feeds = default_rng(0), {}
    for name, spec in program.inputs.items():
        shape = [sizes.get(size, size) for size in spec.shape]
        feeds[name] = rng.random(shape, spec.dtype) if spec.dtype.kind == "f" else np.ones(shape, spec.dtype)
    return feeds


def added_mib(model: Path, sizes: dict[str, int]) -> float:
    program = graphkiln.compile(model)
    before, feeds = status_mib("RssAnon"), inputs_for(program, sizes)
    _outputs = program.run(feeds)
    return status_mib("RssAnon") - before


def work(model: Path, cases: list[dict[str, int]]) -> list[tuple[float, float]]:
    """Seconds and operations. The sizes take turns, so that a change in the machine's speed affects both."""
    program = graphkiln.compile(model)
    feeds = [inputs_for(program, sizes) for sizes in cases]
    runs = [partial(program.run, x) for x in feeds]
    turns = in_turns(runs, lambda run: min(timeit.repeat(run, number=1, repeat=3)), rounds=7)
    operations = (sum(kernel.operations for kernel in program.profile(x, 1).kernels) for x in feeds)
    return list(zip(map(min, turns), operations, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    zoo, worst = parser.parse_args().zoo, 0.0
    print(f"{'model':14}{'grows':10}{'ms':>18}{'arithmetic':>12}{'time':>7}{'MiB':>16}{'memory':>8}")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh_process:
        for name, axis, small, change in CASES:
            model = zoo / name / "model.onnx"
            cases = [small, small | change]
            before, after = (
                (*timed, fresh_process.submit(added_mib, model, sizes).result())
                for timed, sizes in zip(work(model, cases), cases, strict=True)
            )
            time, arithmetic, memory = np.divide(after, before)
            worst = max(worst, time / arithmetic, memory / GROWTH)
            times, sizes = (
                f"{before[0] * 1e3:.1f} > {after[0] * 1e3:.1f}",
                f"{before[2]:.0f} > {after[2]:.0f}",
            )
            timing = f"{times:>18}{arithmetic:11.1f}x{time / arithmetic:7.2f}"
            print(f"{name:14}{axis:10}{timing}{sizes:>16}{memory / GROWTH:8.2f}")
    print(f"worst growth over prediction: {worst:.2f}")
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
