"""`graphkiln perf`."""

from __future__ import annotations

import json as json_text
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphkiln.cli.feeds import Feeds
from graphkiln.cli.peers import open_peer
from graphkiln.cli.reports import describe_inputs, first_few, print_json, print_line, print_table, type_of
from graphkiln.cli.subject import Json, Several, Subject, with_option_groups
from graphkiln.errors import GraphkilnError

if TYPE_CHECKING:
    from graphkiln.runtime.profile import Profile

_ROUNDS, _SECONDS_EACH, _MOST_RUNS = 5, 2.0, 20_000
_SETTLING_SECONDS = 0.05  # for one engine's idle threads to stop spinning before the next is timed
_KERNEL_COLUMNS = {
    "ms": "{ms:.4f}",
    "of run": "{share_of_run:.0%}",
    "GFLOP/s": "{gflops:.1f}",
    "GB/s": "{gbps:.1f}",
    "of peak": "{share_of_peak:.0%}",
    "kernel": "{kernel}",
}


@with_option_groups
def perf(
    subject: Subject,
    feeds: Feeds,
    iterations: Annotated[
        int | None, typer.Option("--iterations", "-n", min=1, help="By default, as many as take two seconds.")
    ] = None,
    against: Annotated[Several, typer.Option(metavar="ENGINE", help="Race onnxruntime or openvino.")] = None,
    kernels: Annotated[int, typer.Option(min=0, help="How many of the slowest kernels to list.")] = 10,
    trace: Annotated[Path | None, typer.Option(help="Write a mean run's timeline, for Perfetto.")] = None,
    json: Json = False,
) -> None:
    """Time a model, show where the time goes, and race other engines."""
    from graphkiln.cli.comparison import Tolerance
    from graphkiln.cli.outputs import write_file
    from graphkiln.runtime.topology import usable_cores

    subject.check_outputs(trace)
    program, threads = subject.compile(), subject.threads or usable_cores()
    inputs = feeds.for_program(program)
    ours = program.run(inputs)
    engines: dict[str, Callable[[], Any]] = {"graphkiln": lambda: program.run(inputs)}
    for name in against or ():
        engines[name] = open_peer(name, subject.onnx_path, inputs, threads)
        theirs = engines[name]()
        if problems := Tolerance().problems(ours, {output: theirs[output] for output in ours}):
            output, problem = next(iter(problems.items()))
            raise GraphkilnError(f"{name} disagrees on {output!r} ({problem}); try verify --against {name}")
    timings = {name: _summary(seconds) for name, seconds in _race(engines, iterations).items()}
    profile = None
    if trace or (kernels and subject.target == "cpu" and not program.fallbacks):
        profile = program.profile(inputs, max(1, int(timings["graphkiln"]["runs"]) // 4))
    if trace and profile:
        write_file(trace, json_text.dumps({"traceEvents": _events(profile)}).encode())
    rows = _kernel_rows(profile) if profile and kernels else []
    if json:
        types = {name: type_of(value) for name, value in inputs.items()}
        report = {"inputs": types, "threads": threads, "engines": timings, "kernels": rows}
        print_json(report | {"fallbacks": program.fallbacks})
        return
    print_line(f"Inputs: {describe_inputs(inputs)}. Threads: {threads}.")
    _print_timings(timings)
    if rows:
        _print_kernels(rows, kernels)
    elif program.fallbacks and subject.target == "cpu":
        typer.echo(f"\nNumPy interprets {', '.join(program.fallbacks)}, so there is no table of kernels.")


def _race(engines: Mapping[str, Callable[[], Any]], iterations: int | None) -> dict[str, list[float]]:
    """They take turns, so that a change in the machine's speed affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(1, _ROUNDS + 1):
        for name, run in engines.items():
            time.sleep(_SETTLING_SECONDS if len(engines) > 1 else 0)
            run()
            seconds, deadline = times[name], time.perf_counter() + _SECONDS_EACH / _ROUNDS
            while len(seconds) < (iterations or _MOST_RUNS) * turn // _ROUNDS:
                start = time.perf_counter()
                run()
                seconds.append(time.perf_counter() - start)
                if not iterations and start + seconds[-1] > deadline:
                    break
    return times


def _summary(seconds: list[float]) -> dict[str, float]:
    import numpy as np

    percentiles = {f"p{x}_ms": float(np.percentile(seconds, x)) * 1e3 for x in (50, 90, 99)}
    return percentiles | {"runs_per_second": len(seconds) / sum(seconds), "runs": len(seconds)}


def _print_timings(timings: Mapping[str, Mapping[str, float]]) -> None:
    rows = [("", "p50 ms", "p90 ms", "p99 ms", "runs/s", "")]
    for name, x in timings.items():
        p50, p90, p99 = (f"{x[key]:#.4g}".rstrip(".") for key in ("p50_ms", "p90_ms", "p99_ms"))
        ratio = x["p50_ms"] / timings["graphkiln"]["p50_ms"]
        note = "" if name == "graphkiln" else f"same answers; graphkiln is {ratio:.2f}x as fast"
        rows.append((name, p50, p90, p99, f"{x['runs_per_second']:,.1f}", note))
    typer.echo()
    print_table(rows, right=range(1, 5))


def _kernel_rows(profile: Profile) -> list[dict[str, Any]]:
    return [
        {
            "kernel": kernel.kind,
            "nodes": kernel.nodes,
            "ms": kernel.seconds * 1e3,
            "share_of_run": kernel.seconds / profile.seconds,
            "gflops": kernel.gflops,
            "gbps": kernel.gbps,
            "share_of_peak": profile.share_of_peak(kernel),
        }
        for kernel in sorted(profile.kernels, key=lambda kernel: -kernel.seconds)
    ]


def _print_kernels(kernels: list[dict[str, Any]], count: int) -> None:
    rows = [[*_KERNEL_COLUMNS, "ONNX nodes"]]
    for kernel in kernels[:count]:
        cells = [template.format(**kernel) for template in _KERNEL_COLUMNS.values()]
        rows.append([*cells, first_few(kernel["nodes"], 1)])
    typer.echo()
    print_table(rows, right=range(5))
    if (total := len(kernels)) > count:
        typer.echo(f"These are the slowest {count} of {total} kernels; --kernels {total} lists all.")


def _events(profile: Profile) -> list[dict[str, Any]]:
    """Chrome's trace format, in microseconds."""
    events, now = [], 0.0
    for kernel in profile.kernels:
        name, duration = " ".join([kernel.kind, *kernel.nodes[:1]]), kernel.seconds * 1e6
        details = {"nodes": kernel.nodes, "GFLOP/s": kernel.gflops, "GB/s": kernel.gbps}
        place = {"ph": "X", "pid": 1, "tid": 1, "ts": now, "dur": duration}
        events.append({"name": name, **place, "args": details})
        now += duration
    return events
