"""Random layers for the paired and int16 microkernels: `python -m tests.fuzz.scaled_products COUNT [FIRST]`.

Random graphs are too narrow to take these. Each result is held to float64's, within the documented bound.
"""

import argparse
import random
from dataclasses import replace
from unittest import mock

import numpy as np

from graphkiln.ir import run_graph
from graphkiln.runtime.processor import runnable_cpus
from graphkiln.targets.cpu.isa.machine import KIB, MACHINES
from tests.graphs import compiled, kinds, module_of, run
from tests.guard_pages import SIDES, guard_pages
from tests.targets.cpu.test_products import conv

BOUNDS = {"full": 5e-7, "fast": 1e-4}
WAYS = [(cpu, "fast") for cpu in runnable_cpus() if cpu.startswith("x86") and cpu != "x86-64-v4"]
WAYS += [(cpu, "full") for cpu in runnable_cpus() if cpu.startswith("x86-64-v4")] * 3


def random_rows(rng, count, depth):
    """Of every kind that takes a path of its own, mixed within each tile."""
    x = rng.standard_normal((count, depth))
    for row, kind in zip(x, rng.integers(12, size=count), strict=True):
        spot = rng.integers(depth)
        match kind:
            case 0:
                row *= 10.0 ** rng.integers(-30, 31)
            case 1:
                row[spot] *= 10.0 ** rng.integers(1, 10)
            case 2:
                row[:] = np.arange(depth) == spot
            case 3:
                row[spot * rng.integers(2) :] = 0
            case 4:
                row[:] = np.maximum(row, 0) + rng.integers(2)
            case 5 if rng.random() < 0.2:
                row[spot] = np.nan
    return x.astype(np.float32)


def check(seed):
    """Gives whether the layer took one of the two microkernels."""
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    cpu, precision = choose.choice(WAYS)
    least = 64 if precision == "fast" else 256
    depth, columns = least + int(2 ** choose.uniform(0, 10.5)), least + choose.choice([0, 1, 32, 64, 77, 128])
    taps = choose.choice([(), (), (1, 1), (2,), (2, 2)])
    geometry = {"stride": 2, "pad": choose.choice([0, 1])}
    weights = rng.standard_normal((columns, depth, *taps)).T * 10 ** rng.uniform(-3, 3, columns)

    def layer(weights):
        def build(g, x):
            x = g.move_axis(x, -1, 1)
            return conv(g, x, weights.T, **geometry) if taps else x @ g.constant(weights)

        return module_of(build, ("n", *"hw"[: len(taps)], depth), dtype=weights.dtype)

    weights = weights.astype(np.float32)
    machine = replace(MACHINES[cpu], has_addition_pipes=True, l2_bytes=choose.choice([64, 1024, 8192]) * KIB)
    with guard_pages(choose.choice(SIDES)), mock.patch.dict(MACHINES, {cpu: machine}):
        code = compiled(layer(weights), cpu=cpu, precision=precision, threads=choose.choice([1, 2]))
        for batch in choose.sample(range(4 if taps else 30), 3):
            shape = (batch, *(choose.randint(2, 6) for _ in taps), depth)
            x = random_rows(rng, int(np.prod(shape[:-1])), depth).reshape(shape).astype(float)
            (actual,), wide = run(code, x.astype(np.float32)), weights.astype(float)
            (exact,) = run_graph(layer(wide).graph, [x])
            column_energies = np.broadcast_to(np.square(wide).reshape(-1, columns).sum(0), wide.shape)
            (energies,) = run_graph(layer(column_energies).graph, [np.square(x)])
            np.testing.assert_array_equal(np.isnan(actual), np.isnan(exact), f"seed {seed}")
            assert not (abs(actual - exact) > BOUNDS[precision] * np.sqrt(energies)).any(), f"seed {seed}"
    return "ConvertRows" in kinds(code)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    scaled = sum(map(check, range(arguments.first, arguments.first + arguments.count)))
    print(f"{arguments.count} layers, 0 failed, {scaled} were scaled")
