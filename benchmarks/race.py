#!/usr/bin/env python3
"""Time graphkiln beside ONNX Runtime and OpenVINO on case_0 of each model folder.

Each engine lives in its own process and is paused while another runs, so that spinning thread
pools cannot slow a rival. Engines take turns; a round gives its median, and the best round counts.
graphkiln and ONNX Runtime get the model as it is, dynamic axes included; OpenVINO is given the
exact shapes, which is its fastest mode. An engine whose answer is wrong gets no time.

With --fast, graphkiln gets precision="fast" and OpenVINO its default, which is bfloat16 on a CPU that
has it. graphkiln may then be off by 0.5% of an output's largest value, and a peer by 10%.

A start is import, load and first run. graphkiln starts twice: with an empty cache, then with the
cache that this left, and the slower latency counts. The summary gives geometric means of ratios.
"""

from __future__ import annotations

import argparse
import math
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from casefiles import Arrays, mismatch, model_folders, read_cases
from measuring import durations, in_turns
from paused_process import PausedProcess
from peers import onnxruntime_session

ROUND_SECONDS = 0.25
FAST_TOLERANCE, FAST_PEER_TOLERANCE = 5e-3, 0.1

# What to time, and how to read its result as arrays by name.
Runner = tuple[Callable[[], Any], Callable[[Any], Arrays]]


def open_graphkiln(model: Path, inputs: Arrays, threads: int, fast: bool) -> Runner:
    import graphkiln

    program = graphkiln.compile(model, threads=threads, **({"precision": "fast"} if fast else {}))
    return lambda: program.run(inputs), dict


def open_onnxruntime(model: Path, inputs: Arrays, threads: int, fast: bool) -> Runner:
    session = onnxruntime_session(model, threads, exact_int8=True)
    names = [output.name for output in session.get_outputs()]
    return lambda: session.run(names, inputs), lambda values: dict(zip(names, values, strict=True))


def open_openvino(model: Path, inputs: Arrays, threads: int, fast: bool) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # send no usage data
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: list(value.shape) for name, value in inputs.items()})
    settings = {"INFERENCE_NUM_THREADS": threads} | ({} if fast else {"INFERENCE_PRECISION_HINT": "f32"})
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return (
        lambda: request.infer(inputs, share_inputs=True, share_outputs=True),
        lambda result: {name: value for port, value in result.items() for name in port.names},
    )


ENGINES = {
    "graphkiln": open_graphkiln,
    "cached": open_graphkiln,
    "onnxruntime": open_onnxruntime,
    "openvino": open_openvino,
}
PEERS = ("onnxruntime", "openvino")


def serve(engine: str, folder: Path, threads: int, fast: bool, pipe: Connection) -> None:
    """Load and check the model, report the cost of that, then time one round per request."""
    try:
        case = next(read_cases(folder))
        if fast:
            allowed = FAST_PEER_TOLERANCE if engine in PEERS else FAST_TOLERANCE
            case = replace(case, tolerance=max(allowed, case.tolerance or 0))
        start = time.perf_counter()
        run, by_name = ENGINES[engine](folder / "model.onnx", dict(case.inputs), threads, fast)
        result = run()
        first_answer = time.perf_counter() - start
        problem = mismatch(case, outputs := by_name(result))
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if problem:
        pipe.send(" ".join(problem.split())[:120])
        return
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    errors = (abs(outputs[name] - x).max() / abs(x).max() for name, x in case.outputs.items() if fast)
    pipe.send((first_answer, peak_mib, float(max(errors, default=0))))
    while pipe.recv():
        run()
        pipe.send(statistics.median(durations(run, ROUND_SECONDS)))


@dataclass
class Result:
    problem: str = ""
    first_answer: float = 0.0
    peak_mib: float = 0.0
    largest_error: float = 0.0  # as a share of the largest value, with --fast
    rounds: list[float] = field(default_factory=list)

    @property
    def latency(self) -> float:
        return min(self.rounds)

    def __str__(self) -> str:
        if self.problem:
            return "-"
        if self.largest_error:
            return f"{self.latency * 1e3:.4g} ms (error {self.largest_error:.1e})"
        return f"{self.latency * 1e3:.4g} ms ({self.first_answer:.2f} s, {self.peak_mib:.0f} MiB)"


def race(folder: Path, engines: list[str], threads: int, fast: bool, rounds: int) -> dict[str, Result]:
    results, workers = {}, {}
    with ExitStack() as running:
        for engine in engines:
            worker = running.enter_context(PausedProcess(serve, engine, folder, threads, fast))
            try:
                reply = worker.reply()
            except EOFError:
                reply = "crashed"
            if isinstance(reply, str):
                results[engine] = Result(reply)
            else:
                results[engine], workers[engine] = Result("", *reply), worker
        medians = in_turns(workers.values(), lambda worker: worker.ask(True), rounds)
    for engine, own in zip(workers, medians, strict=True):
        results[engine].rounds = own
    return results


@dataclass(frozen=True)
class Ratios:
    speedup: float  # the fastest right peer's latency over graphkiln's
    cold: float  # start with an empty cache, over the slower peer's start
    cached: float  # start from the cache, over the quicker peer's start
    memory: float  # peak memory from the cache, over the leaner peer's


def compare(results: dict[str, Result]) -> Ratios | None:
    """None unless graphkiln and at least one peer gave the right answer."""
    right = {engine: result for engine, result in results.items() if not result.problem}
    peers = [right[engine] for engine in PEERS if engine in right]
    if not (peers and "graphkiln" in right and "cached" in right):
        return None
    ours, cached = right["graphkiln"], right["cached"]
    return Ratios(
        min(peer.latency for peer in peers) / max(ours.latency, cached.latency),
        ours.first_answer / max(peer.first_answer for peer in peers),
        cached.first_answer / min(peer.first_answer for peer in peers),
        cached.peak_mib / min(peer.peak_mib for peer in peers),
    )


def summarise(ratios: list[Ratios], bars: argparse.Namespace) -> bool:
    """Print the means, and say whether they meet the bars."""
    speedup, cold, cached, memory = map(statistics.geometric_mean, zip(*map(astuple, ratios), strict=True))
    worst = min(ratio.speedup for ratio in ratios)
    print(
        f"speed-up {speedup:.2f}, worst {worst:.2f}; "
        f"cold start {cold:.1f}x, cached start {cached:.2f}x, memory {memory:.2f}x"
    )
    fast = speedup >= bars.min_mean and worst >= bars.min_worst
    return fast and cold <= bars.max_cold and cached <= bars.max_cached and memory <= bars.max_memory


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("roots", nargs="+", type=Path)
    parser.add_argument("--skip", nargs="+", default=[], metavar="MODEL")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument("--fast", action="store_true")
    for bar in ("--min-mean", "--min-worst"):
        parser.add_argument(bar, type=float, default=0.0, metavar="RATIO")
    for bar in ("--max-cold", "--max-cached", "--max-memory"):
        parser.add_argument(bar, type=float, default=math.inf, metavar="RATIO")
    args = parser.parse_args()
    folders = [f for root in args.roots for f in model_folders(root) if f.name not in args.skip]
    if not folders:
        parser.error("no model.onnx there")

    engines = list(PEERS if args.peers_only else ENGINES)
    print("latency (start, peak memory)")
    print(f"{'model':18}" + "".join(f"{engine:30}" for engine in engines) + "speed-up")
    ratios = []
    for folder in folders:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["GRAPHKILN_CACHE"] = cache
            results = race(folder, engines, args.threads, args.fast, args.rounds)
        ratio = compare(results)
        ratios += [ratio] if ratio else []
        cells = "".join(f"{result!s:30}" for result in results.values())
        print(f"{folder.name:18}{cells}{f'{ratio.speedup:.2f}' if ratio else '-'}", flush=True)
        for engine, result in results.items():
            if result.problem:
                print(f"    {engine}: {result.problem}")
    if args.peers_only:
        return 0
    if len(ratios) < len(folders):
        print(f"no ratio for {len(folders) - len(ratios)} of {len(folders)} models")
        return 1
    return 0 if summarise(ratios, args) else 1


if __name__ == "__main__":
    sys.exit(main())
