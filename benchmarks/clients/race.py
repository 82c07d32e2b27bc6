"""Times each client's whole job on ONNX Runtime and on graphkiln, and prints a Markdown table.

Each engine has its own process, with the client's own choice of threads. They take turns; a round gives its
median, and the best round counts. The answers are compared first.
"""

import argparse
import statistics

from benchmarks.clients.jobs import JOBS
from benchmarks.clients.prepare import prepare
from benchmarks.clients.worker import Worker, assert_same_answers
from benchmarks.measuring import in_turns


def race(job, rounds, duration):
    with Worker(job, on_graphkiln=False) as theirs, Worker(job, on_graphkiln=True) as ours:
        assert_same_answers(ours.report(), theirs.report())
        turns = in_turns([theirs, ours], lambda worker: worker.median_seconds(duration), rounds, pause=0.2)
    return map(min, turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"from {', '.join(JOBS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.7, help="of each round")
    arguments = parser.parse_args()
    prepare()
    print("| Client | Job | ONNX Runtime, ms | graphkiln, ms | Speed-up |\n|---|---|---:|---:|---:|")
    ratios = []
    for job in arguments.jobs:
        theirs, ours = race(job, arguments.rounds, arguments.seconds)
        ratios.append(theirs / ours)
        print(
            f"| {JOBS[job].__doc__} | {theirs * 1e3:.1f} | {ours * 1e3:.1f} | {ratios[-1]:.2f} |", flush=True
        )
    print(f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
