"""The long run: `python -m tests.fuzz.files COUNT [FIRST_SEED]`. It prints each mutant's seed that fails.

Trials run in a child process with a cap on memory and CPU time, so that a crash or a hang is a finding too.
"""

import argparse
import ctypes
import faulthandler
import logging
import multiprocessing
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from tests.fuzz.files.trials import Trials, kind_of

_SECONDS = {"open": 2, "export": 5, "run": 1, "run on cpu": 1}  # of CPU time
_OTHER_SECONDS = 20
_MAX_ADDRESS_SPACE = 3 << 30
_MAX_GROWTH_KILOBYTES = 400_000  # while a file is opened


class Progress(ctypes.Structure):
    """What the child shares with its parent."""

    _fields_ = (
        ("stage", ctypes.c_char * 16),
        *((name, ctypes.c_int64) for name in ("seed", "accepted", "on_cpu", "long_runs", "failed")),
    )


def peak_kilobytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def work(trials, progress, end):
    """Stops early once it has used much memory, which would hide the next trial that does."""

    def enter(stage):
        if progress.stage.startswith(b"open") and peak_kilobytes() > ceiling:
            fail(progress, "took too much memory")
        progress.stage = stage.encode()
        progress.on_cpu += stage == "open on cpu"
        faulthandler.unregister(signal.SIGVTALRM)
        if not stage.startswith("run"):  # show where it hangs
            faulthandler.register(signal.SIGVTALRM, all_threads=False, chain=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS.get(stage, _OTHER_SECONDS))

    resource.setrlimit(resource.RLIMIT_AS, (_MAX_ADDRESS_SPACE, _MAX_ADDRESS_SPACE))
    trials.enter, progress.stage = enter, b""
    start = peak_kilobytes()
    while progress.seed < end and peak_kilobytes() < start + _MAX_GROWTH_KILOBYTES:
        ceiling = peak_kilobytes() + _MAX_GROWTH_KILOBYTES
        try:
            refusal = trials.attempt(progress.seed)
            progress.accepted += refusal is None
            if progress.stage.startswith(b"open") and "MemoryError" in str(refusal):
                fail(progress, f"ran out of memory: {refusal}")
        except Exception:
            fail(progress, f"raised\n{traceback.format_exc(limit=-4)}")
        enter("done")
        progress.seed += 1


def fail(progress, what):
    progress.failed += 1
    print(f"seed {progress.seed} ({kind_of(progress.seed)}, {progress.stage.decode()}) {what}", flush=True)


def supervise(trials, progress, end):
    """A sound model may ask for a vast tensor or number of trips, so a long run is shown but is no fault."""
    while progress.seed < end:
        child = multiprocessing.get_context("fork").Process(target=work, args=(trials, progress, end))
        child.start()
        child.join()
        if child.exitcode == -signal.SIGVTALRM and progress.stage.startswith(b"run"):
            progress.long_runs += 1
            print(f"seed {progress.seed} runs long", flush=True)
        elif child.exitcode:
            fail(progress, f"ended with status {child.exitcode}")
        progress.seed += bool(child.exitcode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    first, end = arguments.first_seed, arguments.first_seed + arguments.count
    logging.disable()
    progress = multiprocessing.RawValue(Progress)
    progress.seed = first
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(Path(folder))
        while progress.seed < end:
            supervise(trials, progress, min(progress.seed + 5000, end))
            print(
                f"{progress.seed - first} files, {progress.accepted} ran, {progress.on_cpu} went to cpu, "
                f"{progress.long_runs} ran long, {progress.failed} failed",
                flush=True,
            )
    sys.exit(progress.failed > 0)


main()
