"""`graphkiln perf`."""

from __future__ import annotations

import json as json_text
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.feeds import Feeds
from graphkiln.cli.reports import describe_inputs, print_json, print_line, print_table
from graphkiln.cli.shared_options import Json, ModelOptions, Several, with_option_groups
from graphkiln.diagnostics.peers import open_peer
from graphkiln.errors import GraphkilnError
from graphkiln.support.text import first_few, type_of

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
    model: ModelOptions,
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
    from graphkiln.diagnostics.outputs import write_file
    from graphkiln.diagnostics.timing import kernel_rows, race, trace_events
    from graphkiln.runtime.topology import usable_cores

    model.check_outputs(trace)
    program, threads = model.compile(), model.threads or usable_cores()
    inputs = feeds.for_program(program)
    ours = program.run(inputs)
    engines: dict[str, Callable[[], Any]] = {"graphkiln": lambda: program.run(inputs)}
    for name in against or ():
        engines[name] = open_peer(name, model.onnx_path, inputs, threads)
        _require_agreement(model, name, inputs, ours, engines[name]())
    timings = race(engines, iterations)
    profile = None
    if trace or (kernels and model.target != "ref" and not program.fallbacks):
        profile = program.profile(inputs, max(1, int(timings["graphkiln"]["runs"]) // 4))
    if trace and profile:
        write_file(trace, json_text.dumps({"traceEvents": trace_events(profile)}).encode())
    rows = kernel_rows(profile) if profile and kernels else []
    if json:
        types = {name: type_of(value) for name, value in inputs.items()}
        report = {"inputs": types, "threads": threads, "engines": timings, "kernels": rows}
        print_json(report | {"fallbacks": program.fallbacks})
        return
    print_line(f"Inputs: {describe_inputs(inputs)}. Threads: {threads}.")
    _print_timings(timings)
    if rows:
        _print_kernels(rows, kernels)
    elif program.fallbacks and model.target != "ref":
        typer.echo(f"\nNumPy interprets {', '.join(program.fallbacks)}, so there is no table of kernels.")


def _require_agreement(
    model: ModelOptions, engine: str, inputs: dict[str, Any], ours: dict[str, Any], theirs: dict[str, Any]
) -> None:
    """As `verify` judges it. A race against other answers would mean nothing."""
    from graphkiln.diagnostics.comparison import Tolerance
    from graphkiln.diagnostics.trials import Trials

    if problems := Tolerance().problems(ours, {output: theirs[output] for output in ours}):
        trials = Trials(model.path, model.shapes, model.options, engine, inputs, Tolerance())
        if not trials.tipped_roundings(ours):
            output, problem = next(iter(problems.items()))
            raise GraphkilnError(
                f"{engine} disagrees on {output!r} ({problem}); try verify --against {engine}"
            )


def _print_timings(timings: Mapping[str, Mapping[str, float]]) -> None:
    rows = [("", "p50 ms", "p90 ms", "p99 ms", "runs/s", "")]
    for name, x in timings.items():
        p50, p90, p99 = (f"{x[key]:#.4g}".rstrip(".") for key in ("p50_ms", "p90_ms", "p99_ms"))
        ratio = x["p50_ms"] / timings["graphkiln"]["p50_ms"]
        note = "" if name == "graphkiln" else f"same answers; graphkiln is {ratio:.2f}x as fast"
        rows.append((name, p50, p90, p99, f"{x['runs_per_second']:,.1f}", note))
    typer.echo()
    print_table(rows, right=range(1, 5))


def _print_kernels(kernels: list[dict[str, Any]], count: int) -> None:
    rows = [[*_KERNEL_COLUMNS, "ONNX nodes"]]
    for kernel in kernels[:count]:
        cells = [template.format(**kernel) for template in _KERNEL_COLUMNS.values()]
        rows.append([*cells, first_few(kernel["nodes"], 1)])
    typer.echo()
    print_table(rows, right=range(5))
    if (total := len(kernels)) > count:
        typer.echo(f"These are the slowest {count} of {total} kernels; --kernels {total} lists all.")
