"""A process that loads one job, reports its answers, and then times it whenever it is asked to."""

import os
import pickle
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.clients.jobs import JOBS
from benchmarks.measuring import durations

TOLERANCE = 1e-3  # of the largest magnitude among an answer's floats. All else must be equal.


class Report(NamedTuple):
    answers: dict
    engine: str  # the module that `import onnxruntime` gave
    has_compiled: bool


class Worker(subprocess.Popen):
    def __init__(self, job, *, on_graphkiln):
        command = [sys.executable, "-m", "benchmarks.clients.worker", job]
        if on_graphkiln:
            command = [sys.executable, "-m", "graphkiln", "exec", "--", *command]
        super().__init__(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
        )

    def report(self):
        return Report(*pickle.load(self.stdout))

    def median_seconds(self, duration):
        self.stdin.write(b"%f\n" % duration)
        self.stdin.flush()
        return pickle.load(self.stdout)


def assert_same_answers(ours, theirs):
    assert (ours.engine, theirs.engine) == ("graphkiln.compat.onnxruntime", "onnxruntime")
    for name, answer in theirs.answers.items():
        have, want = np.asarray(ours.answers[name]), np.asarray(answer)
        assert want.size, f"there are no {name} to compare"
        if want.dtype.kind == "f":
            np.testing.assert_allclose(have, want, 0, TOLERANCE * abs(want).max(), err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(have, want, name)


def serve(job):
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # clients print
        run = JOBS[job]()
        pickle.dump((run(), sys.modules["onnxruntime"].__name__, "llvmlite" in sys.modules), replies)
        replies.flush()
        for line in sys.stdin:
            pickle.dump(statistics.median(durations(run, float(line))), replies)
            replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
