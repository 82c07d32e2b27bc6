"""Time MaxSim beside NumPy and a 500-tree lightgbm(..) beside LightGBM, and both at ten times the size.

python benchmarks/vespa_profiles.py [--documents 1000] [--threads 1]

It needs the package lightgbm. NumPy is timed in two ways, on the whole batch and document by document, and
the quicker one counts. On one thread, time is the process's CPU time. Memory is what a run adds to the peak
of a fresh process, on Linux.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measuring import durations, in_turns, status_mib

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--documents", type=int, default=1000)
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--memory-of", nargs=2, help=argparse.SUPPRESS)
ARGUMENTS = parser.parse_args()
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(ARGUMENTS.threads)

import lightgbm  # noqa: E402
import numpy as np  # noqa: E402

from graphkiln import vespa  # noqa: E402

ROUNDS = 7
FEATURES = [f"attribute(f{number})" for number in range(40)]
QUERY, TOKENS = "tensor<float>(qt{},x[128])", "tensor<int8>(dt{},x[16])"
MAX_SIM = "sum(reduce(sum(query(qt) * unpack_bits(attribute(dt)), x), max, dt), qt)"
MOST_GROWTH = 13  # at ten times the documents, with room for noise and for leaving the cache

Runs = dict[str, Callable[[], np.ndarray]]


def max_sim(folder: Path) -> Callable[[int], Runs]:
    types = {"query(qt)": QUERY, "attribute(dt)": TOKENS}
    program = vespa.compile(MAX_SIM, types, batch=["attribute(dt)"], threads=ARGUMENTS.threads)

    def runs(count: int) -> Runs:
        random = np.random.default_rng(0)
        query, lengths = random.standard_normal((32, 128), np.float32), random.integers(50, 251, count)
        packed, starts = random.integers(0, 256, (lengths.sum(), 16), np.uint8), np.cumsum(lengths) - lengths
        documents, columns = np.split(packed, starts[1:]), np.ascontiguousarray(query.T)
        inputs = {
            "query(qt)": vespa.Tensor(QUERY, query),
            "attribute(dt)": [vespa.Tensor(TOKENS, tokens) for tokens in documents],
        }

        def products(tokens: np.ndarray) -> np.ndarray:
            return np.unpackbits(tokens, 1).astype(np.float32) @ columns

        return {
            "graphkiln": lambda: program.run(inputs)["value"],
            "NumPy, whole batch": lambda: np.maximum.reduceat(products(packed), starts).sum(1),
            "NumPy, by document": lambda: np.array([products(x).max(0).sum() for x in documents]),
        }

    return runs


def trees(folder: Path) -> Callable[[int], Runs]:
    profile = folder / "schemas/doc/p.profile"
    program = vespa.load(profile, batch=FEATURES, threads=ARGUMENTS.threads)
    booster = lightgbm.Booster(model_file=folder / "booster.txt")

    def runs(count: int) -> Runs:
        rows = np.random.default_rng(1).standard_normal((count, len(FEATURES)))
        inputs = dict(zip(FEATURES, np.ascontiguousarray(rows.T), strict=True))
        return {
            "graphkiln": lambda: program.run(inputs)["first-phase"],
            "LightGBM": lambda: booster.predict(rows, num_threads=ARGUMENTS.threads),
        }

    return runs


def train(folder: Path) -> None:
    """With LightGBM's default of 31 leaves to a tree."""
    random = np.random.default_rng(0)
    rows = random.standard_normal((5000, len(FEATURES)))
    labels = np.tanh(rows @ random.standard_normal((len(FEATURES), 8)) / 4).sum(1)
    booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(rows, labels, feature_name=FEATURES), 500)
    booster.save_model(folder / "booster.txt")
    profile = 'rank-profile p {\n first-phase {\n expression: lightgbm("m.json")\n }\n}\n'
    for name, text in ("models/m.json", json.dumps(booster.dump_model())), ("schemas/doc/p.profile", profile):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)


CASES = {"MaxSim": (max_sim, 2), "lightgbm": (trees, 3)}  # each with the speed-up that it must reach


def milliseconds(runs: Runs) -> dict[str, float]:
    """The first round does not count."""
    clock = time.process_time if ARGUMENTS.threads == 1 else time.perf_counter
    turns = in_turns(runs.values(), lambda run: durations(run, 0, clock)[0], ROUNDS + 1)
    return {name: 1000 * statistics.median(own[1:]) for name, own in zip(runs, turns, strict=True)}


def print_added_megabytes(case: str, folder: Path) -> None:
    runs = CASES[case][0](folder)
    ours = [runs(ARGUMENTS.documents * factor)["graphkiln"] for factor in (1, 10)]
    runs(1)["graphkiln"]()
    ctypes.CDLL(None).malloc_trim(0)  # or a run would reuse what was freed, and seem to need nothing
    before = status_mib("VmRSS")
    for run in ours:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        run()
        print(status_mib("VmHWM") - before)


def main() -> int:
    if ARGUMENTS.memory_of:
        print_added_megabytes(ARGUMENTS.memory_of[0], Path(ARGUMENTS.memory_of[1]))
        return 0
    count, falls_short = ARGUMENTS.documents, False
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder))
        for name, (case, needed) in CASES.items():
            runs_for = case(Path(folder))
            runs = runs_for(count)
            for run in runs.values():
                np.testing.assert_allclose(runs["graphkiln"](), run(), 1e-4, 1e-4)
            times = milliseconds(runs | {"tenfold": runs_for(10 * count)["graphkiln"]})
            growth = times.pop("tenfold") / times["graphkiln"]
            speed_up = min(ms for other, ms in times.items() if other != "graphkiln") / times["graphkiln"]
            print(
                f"{name}, {count} documents: " + "; ".join(f"{key} {ms:.1f} ms" for key, ms in times.items())
            )
            print(
                f"  speed-up {speed_up:.2f} (needs {needed}); time at ten times the documents: x{growth:.1f}"
            )
            command = [sys.executable, *sys.argv, "--memory-of", name, folder]
            small, large = map(float, subprocess.check_output(command).split())
            print(
                f"  a run adds {small:.1f} MB to the process, and {large:.1f} MB at ten times the documents"
            )
            falls_short |= speed_up < needed or growth > MOST_GROWTH
    return int(falls_short)


if __name__ == "__main__":
    sys.exit(main())
