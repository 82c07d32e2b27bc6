"""`graphkiln compile`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from graphkiln.cli.reports import print_json, print_written
from graphkiln.cli.shared_options import Json, ModelOptions, with_option_groups


class Emit(StrEnum):
    KILN = "kiln"
    C_LIBRARY = "c-library"


@with_option_groups
def compile(
    model: ModelOptions,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, the model's name in this folder.")
    ] = None,
    emit: Annotated[
        Emit, typer.Option(help="c-library writes OUTPUT.o, OUTPUT.h and OUTPUT.weights.")
    ] = Emit.KILN,
    json: Json = False,
) -> None:
    """Write a .kiln file or a C library, for any CPU."""
    stem = Path(model.path).stem
    if emit is Emit.C_LIBRARY:
        output = output or Path(stem)
        files = _write_library(model, output / stem if output.is_dir() else output)
    else:
        files = [output or Path(f"{stem}.kiln")]
        if not model.is_saved:  # which may be compiled again in place
            model.check_outputs(*files)
        _write_program(model, files[0])
    if json:
        print_json({"files": {str(file): file.stat().st_size for file in files}})
    else:
        print_written(*files)


def _write_program(model: ModelOptions, path: Path) -> None:
    from graphkiln.compilation.onnx_recipe import OnnxRecipe
    from graphkiln.runtime.processor import runnable_cpus

    if model.target == "cpu" and model.cpu not in (None, *runnable_cpus()):
        OnnxRecipe(model.onnx_path, model.shapes, model.options).save_for_another_cpu(path)
        return
    program = model.compile()
    program.save(path)
    if program.fallbacks and model.target == "cpu":
        interpreted = ", ".join(program.fallbacks)
        typer.echo(f"warning: NumPy interprets {interpreted}, so each load will compile again", err=True)


def _write_library(model: ModelOptions, stem: Path) -> list[Path]:
    from graphkiln.diagnostics.outputs import write_files
    from graphkiln.targets.cpu.library import build_library

    stem = stem.with_suffix("") if stem.suffix in (".o", ".h") else stem
    library = build_library(model.lower(), model.options, stem.name)
    files = {Path(f"{stem}{extension}"): pieces for extension, pieces in library.items()}
    model.check_outputs(*files)
    write_files(files)
    return list(files)
