"""`graphkiln compile`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from graphkiln.cli.reports import print_json, print_written
from graphkiln.cli.subject import Json, Subject, with_option_groups


class Emit(StrEnum):
    KILN = "kiln"
    C_LIBRARY = "c-library"


@with_option_groups
def compile(
    subject: Subject,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, the model's name in this folder.")
    ] = None,
    emit: Annotated[
        Emit, typer.Option(help="c-library writes OUTPUT.o, OUTPUT.h and OUTPUT.weights.")
    ] = Emit.KILN,
    json: Json = False,
) -> None:
    """Write a .kiln file or a C library, for any CPU."""
    stem = Path(subject.path).stem
    if emit is Emit.C_LIBRARY:
        output = output or Path(stem)
        files = _write_library(subject, output / stem if output.is_dir() else output)
    else:
        files = [output or Path(f"{stem}.kiln")]
        if not subject.is_saved:  # which may be compiled again in place
            subject.check_outputs(*files)
        _write_program(subject, files[0])
    if json:
        print_json({"files": {str(file): file.stat().st_size for file in files}})
    else:
        print_written(*files)


def _write_program(subject: Subject, path: Path) -> None:
    from graphkiln.runtime.processor import runnable_cpus

    if subject.target == "cpu" and subject.cpu not in (None, *runnable_cpus()):
        _write_for_another_cpu(subject, path)
        return
    program = subject.compile()
    program.save(path)
    if program.fallbacks and subject.target == "cpu":
        interpreted = ", ".join(program.fallbacks)
        typer.echo(f"warning: NumPy interprets {interpreted}, so each load will compile again", err=True)


def _write_for_another_cpu(subject: Subject, path: Path) -> None:
    from graphkiln.compilation.onnx_recipe import OnnxRecipe
    from graphkiln.runtime.entries import Entry
    from graphkiln.runtime.saved import replacing
    from graphkiln.targets import cpu

    recipe = OnnxRecipe(subject.onnx_path, subject.shapes, subject.options)
    source = recipe.read()
    artifact = cpu.build_artifact(cpu.prepare_native(source.lower()), recipe.options)
    with replacing(path) as file:
        recipe.write(file, Entry(artifact, source.inputs))


def _write_library(subject: Subject, stem: Path) -> list[Path]:
    from graphkiln.cli.outputs import write_files
    from graphkiln.targets.cpu.toolchain.library import build_library

    stem = stem.with_suffix("") if stem.suffix in (".o", ".h") else stem
    library = build_library(subject.lower(), subject.options, stem.name)
    files = {Path(f"{stem}{extension}"): pieces for extension, pieces in library.items()}
    write_files(files)
    return list(files)
