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
from graphkiln.cli.reports import describe_inputs, print_json, print_table, type_of
from graphkiln.cli.subject import Json, Several, Subject, with_option_groups
from graphkiln.errors import GraphkilnError

if TYPE_CHECKING:
    from graphkiln.runtime.profile import Profile

_ROUNDS, _SECONDS_EACH, _MOST_RUNS = 5, 2.0, 20_000
_SETTLING_SECONDS = 0.05  # for one engine's idle threads to stop spinning before the next is timed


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
    from graphkiln.runtime.system import usable_cores

    program, threads = subject.compile(), subject.threads or usable_cores()
    inputs = feeds.for_program(program)
    ours = program.run(inputs)
    engines: dict[str, Callable[[], Any]] = {"graphkiln": lambda: program.run(inputs)}
    for name in against or ():
        engines[name] = open_peer(name, subject.onnx_path, inputs, threads)
        theirs = engines[name]()
        for output, problem in Tolerance().problems(ours, {x: theirs[x] for x in ours}).items():
            raise GraphkilnError(f"{name} disagrees on {output!r} ({problem}); try verify --against {name}")
    timings = {name: _summary(seconds) for name, seconds in _race(engines, iterations).items()}
    profile = None
    if trace or (kernels and subject.target == "cpu" and not program.fallbacks):
        profile = program.profile(inputs, max(1, int(timings["graphkiln"]["runs"]) // 4))
    if trace and profile:
        trace.write_text(json_text.dumps({"traceEvents": _events(profile)}))
    rows = _kernel_rows(profile) if profile and kernels else []
    if json:
        types = {name: type_of(value) for name, value in inputs.items()}
        report = {"inputs": types, "threads": threads, "engines": timings, "kernels": rows}
        print_json(report | {"fallbacks": program.fallbacks})
        return
    typer.echo(f"Inputs: {describe_inputs(inputs)}. Threads: {threads}.\n")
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
    print_table(rows, right=range(1, 5))


def _kernel_rows(profile: Profile) -> list[dict[str, Any]]:
    return [
        {
            "kernel": x.kind,
            "nodes": x.nodes,
            "ms": x.seconds * 1e3,
            "share_of_run": x.seconds / profile.seconds,
        }
        | {"gflops": x.gflops, "gbps": x.gbps, "share_of_peak": profile.share_of_peak(x)}
        for x in sorted(profile.kernels, key=lambda kernel: -kernel.seconds)
    ]


def _print_kernels(kernels: list[dict[str, Any]], count: int) -> None:
    rows = [("ms", "of run", "GFLOP/s", "GB/s", "of peak", "kernel", "ONNX nodes")]
    for x in kernels[:count]:
        more = f" and {len(x['nodes']) - 1} more" if len(x["nodes"]) > 1 else ""
        rates = f"{x['gflops']:.1f}", f"{x['gbps']:.1f}", f"{x['share_of_peak']:.0%}"
        rows.append(
            (
                f"{x['ms']:.4f}",
                f"{x['share_of_run']:.0%}",
                *rates,
                x["kernel"],
                "".join(x["nodes"][:1]) + more,
            )
        )
    typer.echo()
    print_table(rows, right=range(5))
    if len(kernels) > count:
        typer.echo(
            f"These are the slowest {count} of {len(kernels)} kernels; --kernels {len(kernels)} lists all."
        )


def _events(profile: Profile) -> list[dict[str, Any]]:
    """Chrome's trace format, in microseconds."""
    events, now = [], 0.0
    for kernel in profile.kernels:
        details = {"nodes": kernel.nodes, "GFLOP/s": kernel.gflops, "GB/s": kernel.gbps}
        name = " ".join([kernel.kind, *kernel.nodes[:1]])
        events.append(
            {
                "name": name,
                "ph": "X",
                "pid": 1,
                "tid": 1,
                "ts": now,
                "dur": kernel.seconds * 1e6,
                "args": details,
            }
        )
        now += kernel.seconds * 1e6
    return events
