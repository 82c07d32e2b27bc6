"""`graphkiln inspect`."""

from __future__ import annotations

import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphkiln.cli.reports import megabytes, print_json, print_lines, print_table, print_written, printable
from graphkiln.cli.subject import Json, Subject, with_option_groups
from graphkiln.errors import ModelError, NeedsExample

if TYPE_CHECKING:
    from onnx import ValueInfoProto

    from graphkiln.signature import Spec

_STAGES = "imported, sweep-1, sweep-2..., optimised, quantised, expanded, schedule, llvm or assembly"


@with_option_groups
def inspect(
    subject: Subject,
    stage: Annotated[str | None, typer.Option(help=f"Print the program at a stage: {_STAGES}.")] = None,
    draw: Annotated[
        Path | None, typer.Option(help="Draw the graph with its kernels marked, as .dot, .svg or .png.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the stage to a file.")] = None,
    json: Json = False,
) -> None:
    """Describe a model, print a stage of its compilation, or draw it."""
    from graphkiln.cli.outputs import write_file

    subject.check_outputs(draw, output)
    if draw:
        from graphkiln.cli.drawing import draw_model

        write_file(draw, draw_model(subject, draw.suffix))
        print_written(draw, err=json)
    if stage or output:
        from graphkiln.cli.stages import format_stage

        text = format_stage(subject.lower(), subject.options, stage or "optimised")
        if output:
            write_file(output, f"{text}\n".encode())
        elif json:
            print_json({"stage": stage, "text": text})
        else:
            print_lines(text)
    elif json or not draw:
        report = _describe_saved(subject) if subject.is_saved else _describe_onnx(subject)
        (print_json if json else _print_report)(report)


def _describe_onnx(subject: Subject) -> dict[str, Any]:
    from collections import Counter

    from graphkiln.cli.surgery import all_nodes
    from graphkiln.frontends.onnx import Source
    from graphkiln.frontends.onnx.loading import load_file
    from graphkiln.targets import cpu

    path = Path(subject.path)
    model = load_file(path)
    graph, size = model.graph, path.stat().st_size
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: _declared(value) for value in graph.input if value.name not in constants}
    outputs = {value.name: _declared(value) for value in graph.output}
    verdict: dict[str, Any]
    try:
        source = Source(model, path, subject.shapes)
        size += sum(map(os.path.getsize, source.files.values()))
        module = source.lower()
        inputs, outputs = dict(module.inputs), dict(module.outputs)
        verdict = {"interpreted": [*cpu.PIPELINE.splitter.interpreted_operators(cpu.prepare(module.graph))]}
    except NeedsExample as error:
        verdict = {"deferred": f"compiled at the first run, since {error}"}
    except ModelError as error:
        verdict = {"unsupported": str(error)}
    operators = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in all_nodes(graph))
    return {
        "model": subject.model,
        "bytes": size,
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": {opset.domain or "ai.onnx": opset.version for opset in model.opset_import},
        **_ports(inputs, outputs),
        "operators": dict(operators.most_common()),
        **verdict,
    }


def _declared(value: ValueInfoProto) -> Spec | None:
    from graphkiln.frontends.onnx.declarations import read_type

    declared = read_type(value.type, value.name)
    return declared.spec(value.name) if declared else None


def _describe_saved(subject: Subject) -> dict[str, Any]:
    """It runs none of the file's code."""
    from graphkiln.compilation.saved_recipe import SavedRecipe
    from graphkiln.runtime.saved import open_saved

    saved = open_saved(subject.path)
    source = SavedRecipe(saved, None, True).read()
    return {
        "model": subject.model,
        "bytes": os.path.getsize(subject.path),
        "source": saved.source.kind,
        **_ports({name: x for name, x in source.inputs.items() if x.required}, source.outputs),
        "code": f"to be recompiled: {saved.obstacle}" if saved.obstacle else f"for {saved.cpu}, ready to run",
    }


def _ports(inputs: dict[str, Any], outputs: dict[str, Any]) -> dict[str, dict[str, str]]:
    sides = {"inputs": inputs, "outputs": outputs}
    return {
        side: {name: str(x or "undeclared") for name, x in specs.items()} for side, specs in sides.items()
    }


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
