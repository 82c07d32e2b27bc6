"""The long run: `python -m tests.fuzz COUNT [FIRST_SEED]`. It shrinks and prints each model that fails."""

import argparse
import os
import signal
import sys
import traceback

import onnx

from tests.fuzz.generator import random_case
from tests.fuzz.oracle import check

_SECONDS = 300  # after which a case counts as hung


def in_child(action):
    """The exit status of a process that does this, so that a crash or a hang is a finding too."""
    if (child := os.fork()) == 0:
        signal.alarm(_SECONDS)
        try:
            action()
        except Exception:
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def report(seed, status):
    case = random_case(seed).shrunk(lambda smaller: in_child(lambda: check(smaller, seed)) == status)
    print(f"seed {seed} ends with status {status}:\n{onnx.printer.to_text(case.model().graph)}", flush=True)
    try:
        check(case, seed)
    except Exception:
        traceback.print_exc(limit=-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    arguments, failures = parser.parse_args(), 0
    check(random_case(0, steps=2), 0)  # so that no child has to import the compiler
    for done, seed in enumerate(range(arguments.first_seed, arguments.first_seed + arguments.count), 1):
        if status := in_child(lambda seed=seed: check(random_case(seed), seed)):
            failures += 1
            print(f"seed {seed} fails", flush=True)
            in_child(lambda seed=seed, status=status: report(seed, status))
        if done % 10 == 0 or done == arguments.count:
            print(f"{done} models, {failures} failed", flush=True)
    sys.exit(failures > 0)


main()
