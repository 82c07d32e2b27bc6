"""`graphkiln quantize`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import graphkiln
from graphkiln.cli.reports import print_json, print_lines, print_written
from graphkiln.cli.shared_options import MODES, Calibration, Json, ModelOptions

if TYPE_CHECKING:
    from graphkiln.quantizer.report import Report


def quantize(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://owner/repo/file.onnx.")
    ],
    mode: Annotated[str, typer.Argument(metavar="MODE", help=f"{MODES}.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, MODEL.MODE.onnx.")
    ] = None,
    calibration: Calibration = None,
    percentile: Annotated[
        float | None, typer.Option(help="Such as 99.99, for ranges without outliers. By default, min to max.")
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="Keep layers in float32 until no output's relative error is larger.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a standard ONNX model of lower precision, and report its error."""
    from graphkiln.diagnostics.outputs import write_files
    from graphkiln.quantizer.protos import as_files

    reports: list[Report] = []
    chosen = ModelOptions(model)
    source = chosen.onnx_path
    output = output or Path(f"{Path(source).stem}.{mode}.onnx")
    chosen.check_outputs(output)
    result = graphkiln.quantize(
        source, mode, calibration, percentile=percentile, max_error=max_error, report=reports.append
    )
    files = as_files(result, output)
    chosen.check_outputs(*files)
    write_files(files)
    if json:
        print_json(
            {"output": output, "bytes": sum(file.stat().st_size for file in files), **asdict(reports[0])}
        )
    else:
        print_lines(str(reports[0]))
        print_written(*files)
