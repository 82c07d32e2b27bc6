"""Shows that the random models have teeth: `python -m tests.fuzz.faults [PATTERN]`.

It plants each fault that matches in a copy of the source, and runs random models on it until one fails.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import graphkiln

SOURCE = Path(graphkiln.__file__).parent
_MAX_MODELS = 5000


class Edit(NamedTuple):
    file: str
    right: str
    wrong: str


class Fault(NamedTuple):
    name: str
    edits: list[Edit]
    first_seed: int  # one that catches it saves time, but a change to the generator moves them all


FAULTS = [
    Fault(
        "A cast that drops the sign is skipped",
        [Edit("passes/casts.py", "lowest <= low and high <= highest", "high <= highest")],
        first_seed=195,
    ),
    Fault(
        "A max pool ignores padding with zeros",
        [Edit("passes/padding.py", "fill == 0 and never_negative(x)", "fill == 0")],
        first_seed=1553,
    ),
    Fault(
        "A mean over other axes passes for a layer normalisation's",
        [
            Edit(
                "passes/normalisation.py",
                "_as_mean(centre) == (uncentred, mean.axes)",
                "_as_mean(centre) and _as_mean(centre).of is uncentred",
            )
        ],
        first_seed=601,
    ),
    Fault(
        "A slice runs one element past its part of a concat",
        [Edit("passes/concats.py", "known_le(high + 1,", "known_le(high,")],
        first_seed=233,
    ),
    Fault(
        "A mask of positions takes < for <=",
        [Edit("passes/indices.py", 'int(node.op.function == "lt")', "0")],
        first_seed=843,
    ),
    Fault(
        "A buffer is reused by the last kernel that reads it",
        [
            Edit(
                "schedule/liveness.py", "for time in range(now, first):", "for time in range(now, first + 1):"
            )
        ],
        first_seed=0,
    ),
    Fault(
        "A band of an image lacks its last row",
        [Edit("targets/cpu/chains.py", "(rows - 1) * stride + span,", "(rows - 1) * stride + span - 1,")],
        first_seed=127,
    ),
    Fault(
        "The spare lanes of a reduction count as zeros",
        [Edit("targets/cpu/kernels/rows/reduction.py", "select(value, neutral)", "select(value, 0)")],
        first_seed=56,
    ),
    Fault(
        "An integer convolution pads with 0, and not its zero point",
        [
            Edit(
                "targets/cpu/kernels/convolution/lowering.py",
                "fill = fill or Formula.filled(",
                "fill = Formula.filled(",
            )
        ],
        first_seed=727,
    ),
    Fault(
        "Attention does not rescale its total when a later block has a larger score",
        [Edit("targets/cpu/kernels/attention/many_queries.py", "total.value *= decay", "pass")],
        first_seed=823,
    ),
    Fault(
        "A recurrence's unread result is kept, and made private to a thread though it has no bound",
        [
            Edit("frontends/onnx/source.py", "Module(without_unused_results(", "Module(("),
            Edit("schedule/liveness.py", "set(filter(_is_bounded, local))", "local"),
            Edit("schedule/liveness.py", "    check_storage(schedule, storage)", ""),
        ],
        first_seed=0,
    ),
    Fault(
        "A loop whose trips differ in a rank or an axis is refused",
        [Edit("frontends/onnx/operators/loops.py", "cause = str(error)", "raise ModelError(str(error))")],
        first_seed=0,
    ),
    Fault(
        "An optional input that is empty only at run time counts as given",
        [Edit("frontends/onnx/absent_inputs.py", "if not unsure:", "if True:")],
        first_seed=475,
    ),
    Fault(
        "Winograd's method takes a tile with a huge finite value",
        [
            Edit(
                "targets/cpu/kernels/convolution/winograd_transforms.py",
                "(least * _MOST_UNEVEN).at_most(",
                "(least + LARGEST_SAFE**2).at_most(",
            )
        ],
        first_seed=0,
    ),
    Fault(
        "A transposed convolution multiplies by a zero past its kernel",
        [
            Edit("ops/transposed_convolution.py", "reversed(range(size))", "reversed(range(size + 1))"),
            Edit(
                "ops/transposed_convolution.py",
                "rank, (channels, depth) = len(sets), weights.shape[:2]",
                "rank, (channels, depth) = len(sets), weights.shape[:2]; "
                "weights = g.pad(weights, (0,) * weights.rank, (0, 0, *[1] * rank))",
            ),
        ],
        first_seed=0,
    ),
]


def plant(fault, folder):
    package = shutil.copytree(SOURCE, Path(folder, "graphkiln"), dirs_exist_ok=True)
    for file, right, wrong in fault.edits:
        source = (package / file).read_text(encoding="utf-8")
        if right not in source:
            sys.exit(f"{file} no longer has {right!r}: plant this fault anew")
        (package / file).write_text(source.replace(right, wrong), encoding="utf-8")


def first_failure(count, first_seed, folder):
    """The first seed that fails on the copy of graphkiln in this folder, or None."""
    command = [sys.executable, "-m", "tests.fuzz", str(count), str(first_seed), "--stop"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    seeds = (int(line.split()[1]) for line in run.stdout.splitlines() if line.startswith("seed"))
    return next(seeds, None)


def main():
    missed = 0
    for fault in (fault for fault in FAULTS if re.search("".join(sys.argv[1:]), fault.name)):
        with tempfile.TemporaryDirectory() as folder:
            plant(fault, folder)
            seed = first_failure(_MAX_MODELS, fault.first_seed, folder)
        is_caught = seed is not None and first_failure(1, seed, SOURCE.parent) is None
        print(f"{fault.name}: {f'caught by seed {seed}' if is_caught else 'MISSED'}", flush=True)
        missed += not is_caught
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
