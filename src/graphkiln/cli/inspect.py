"""`graphkiln inspect`."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.reports import megabytes, print_json, print_lines, print_table, print_written
from graphkiln.cli.shared_options import Json, ModelOptions, with_option_groups
from graphkiln.support.text import printable

_STAGES = "imported, sweep-1, sweep-2..., optimised, quantised, packed, expanded, schedule, llvm or assembly"


@with_option_groups
def inspect(
    model: ModelOptions,
    stage: Annotated[str | None, typer.Option(help=f"Print the program at a stage: {_STAGES}.")] = None,
    draw: Annotated[
        Path | None, typer.Option(help="Draw the graph with its kernels marked, as .dot, .svg or .png.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the stage to a file.")] = None,
    json: Json = False,
) -> None:
    """Describe a model, print a stage of its compilation, or draw it."""
    from graphkiln.diagnostics.outputs import write_file

    model.check_outputs(draw, output)
    if draw:
        from graphkiln.diagnostics.drawing import draw_model

        write_file(draw, draw_model(model.onnx_path, model.lower(), model.options, draw.suffix))
        print_written(draw, err=json)
    if stage or output:
        from graphkiln.diagnostics.stages import format_stage

        text = format_stage(model.lower(), model.options, stage or "optimised")
        if output:
            write_file(output, f"{text}\n".encode())
        elif json:
            print_json({"stage": stage, "text": text})
        else:
            print_lines(text)
    elif json or not draw:
        from graphkiln.diagnostics.description import describe_onnx, describe_saved

        report = describe_saved(model.path) if model.is_saved else describe_onnx(model.path, model.shapes)
        (print_json if json else _print_report)({"model": model.name} | report)


def _print_report(report: dict[str, Any]) -> None:
    rows = [("model", f"{report.pop('model')} ({megabytes(report.pop('bytes'))})")]
    for title, value in report.items():
        if title in ("inputs", "outputs"):
            width = max((len(printable(name)) for name in value), default=0)
            lines = [f"{printable(name):{width}}  {spec}" for name, spec in value.items()]
        elif isinstance(value, dict):  # a no-break space keeps each name with its number
            wrapped = textwrap.wrap(", ".join(f"{name}\xa0{number}" for name, number in value.items()), 90)
            lines = [line.replace("\xa0", " ") for line in wrapped]
        elif isinstance(value, list):
            lines = [", ".join(value) or "nothing: every operator compiles to native code"]
        else:
            lines = textwrap.wrap(value, 90)
        rows += [("" if index else title, line) for index, line in enumerate(lines)]
    print_table(rows)
