"""Shows that the random models have teeth: `python -m tests.fuzz.faults`.

It plants each fault in a copy of the source, and runs random models on that copy until one fails.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import graphkiln

_MAX_MODELS = 5000


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    first_seed: int  # one that catches it saves time, but a change to the generator moves them all


FAULTS = [
    Fault(
        "A cast that drops the sign is skipped",
        "passes/casts.py",
        "lowest <= low and high <= highest",
        "high <= highest",
        first_seed=5,
    ),
    Fault(
        "A max pool ignores padding with zeros",
        "passes/padding.py",
        "fill == 0 and never_negative(x)",
        "fill == 0",
        first_seed=1553,
    ),
    Fault(
        "A mean over other axes passes for a layer normalisation's",
        "passes/normalisation.py",
        "_as_mean(centre) == (uncentred, mean.axes)",
        "_as_mean(centre) and _as_mean(centre).of is uncentred",
        first_seed=601,
    ),
    Fault(
        "A slice runs one element past its part of a concat",
        "passes/concats.py",
        "known_le(high + 1,",
        "known_le(high,",
        first_seed=233,
    ),
    Fault(
        "A mask of positions takes < for <=",
        "passes/indices.py",
        'int(node.op.function == "lt")',
        "0",
        first_seed=843,
    ),
    Fault(
        "A buffer is reused by the last kernel that reads it",
        "schedule/liveness.py",
        "for time in range(now, first):",
        "for time in range(now, first + 1):",
        first_seed=0,
    ),
    Fault(
        "A band of an image lacks its last row",
        "targets/cpu/chains.py",
        "(rows - 1) * stride + span,",
        "(rows - 1) * stride + span - 1,",
        first_seed=127,
    ),
    Fault(
        "The spare lanes of a reduction count as zeros",
        "targets/cpu/kernels/rows/reduction.py",
        "select(value, neutral)",
        "select(value, 0)",
        first_seed=56,
    ),
    Fault(
        "An integer convolution pads with 0, and not its zero point",
        "targets/cpu/kernels/convolution/lowering.py",
        "fill = fill or Formula.filled(",
        "fill = Formula.filled(",
        first_seed=727,
    ),
    Fault(
        "Attention does not rescale its total when a later block has a larger score",
        "targets/cpu/kernels/attention/online_softmax.py",
        "total.value *= decay",
        "pass",
        first_seed=823,
    ),
]


def plant(fault, folder):
    package = shutil.copytree(Path(graphkiln.__file__).parent, Path(folder, "graphkiln"), dirs_exist_ok=True)
    source = (package / fault.file).read_text()
    if fault.right not in source:
        sys.exit(f"{fault.file} no longer has {fault.right!r}: plant this fault anew")
    (package / fault.file).write_text(source.replace(fault.right, fault.wrong))


def first_failure(count, first_seed, folder):
    """The first seed that fails on the copy of graphkiln in this folder, or None."""
    command = [sys.executable, "-m", "tests.fuzz", str(count), str(first_seed), "--stop"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    seeds = (int(line.split()[1]) for line in run.stdout.splitlines() if line.startswith("seed"))
    return next(seeds, None)


def main():
    missed = 0
    for fault in FAULTS:
        with tempfile.TemporaryDirectory() as folder:
            plant(fault, folder)
            seed = first_failure(_MAX_MODELS, fault.first_seed, folder)
        is_caught = seed is not None and first_failure(1, seed, Path(graphkiln.__file__).parents[1]) is None
        print(f"{fault.name}: {f'caught by seed {seed}' if is_caught else 'MISSED'}", flush=True)
        missed += not is_caught
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
