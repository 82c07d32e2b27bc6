"""The long run: `python -m tests.fuzz COUNT [FIRST_SEED]`. It shrinks and prints each model that fails."""

import argparse
import gc
import hashlib
import multiprocessing
import os
import signal
import sys
import traceback

from tests.fuzz.generator import random_case
from tests.fuzz.oracle import check
from tests.onnx_models import check_node

_BATCH = 100  # models for each child process
_CPU_SECONDS, _WALL_SECONDS = 60, 900  # after which a model counts as hung


def in_child(action, *arguments):
    """The exit status of a process that does this, so that a crash or a hang is a finding too."""
    if (child := os.fork()) == 0:
        try:
            action(*arguments)
        except AssertionError:
            os._exit(1)
        except Exception:
            os._exit(2)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def check_in_time(case, seed):
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    signal.alarm(_WALL_SECONDS)
    check(case, seed)


def check_batch(seeds, digests):
    for index, seed in enumerate(seeds):
        try:
            check_in_time(case := random_case(seed), seed)
        except Exception as error:
            print(f"{type(error).__name__}: {error}", flush=True)
            raise
        digests[index] = int.from_bytes(hashlib.sha256(case.model().SerializeToString()).digest()[:7])


def report(seed, status):
    case = random_case(seed).shrunk(lambda smaller: in_child(check_in_time, smaller, seed) == status)
    print(case.text(), flush=True)
    try:
        check_in_time(case, seed)
    except Exception:
        traceback.print_exc(limit=-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--stop", action="store_true", help="at the first failure, and do not shrink it")
    parser.add_argument("--list", action="store_true", help="name the failures, and do not shrink them")
    arguments = parser.parse_args()
    check_node("cpu", "Neg", [[1.0]])  # so that no child has to import the compiler or ONNX Runtime
    gc.freeze()
    gc.set_threshold(50_000)
    waiting = range(arguments.first_seed, arguments.first_seed + arguments.count)
    distinct, failures = set(), 0
    while seeds := waiting[:_BATCH]:
        digests = multiprocessing.RawArray("q", len(seeds))
        status = in_child(check_batch, seeds, digests)
        passed = [digest for digest in digests if digest]
        distinct.update(passed)
        waiting = waiting[len(passed) :]
        if status:
            seed, waiting, failures = waiting[0], waiting[1:], failures + 1
            print(f"seed {seed} ends with status {status}:", flush=True)
            if arguments.stop:
                break
            if not arguments.list:
                in_child(report, seed, status)
        done = arguments.count - len(waiting)
        print(f"{done} models, {failures} failed, {len(distinct)} different ones passed", flush=True)
    sys.exit(failures > 0)


main()
