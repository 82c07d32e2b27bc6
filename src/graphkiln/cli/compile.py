"""`graphkiln compile`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graphkiln.cli.reports import megabytes, print_json
from graphkiln.cli.subject import Json, Subject, with_option_groups
from graphkiln.errors import GraphkilnError

if TYPE_CHECKING:
    from graphkiln.options import Options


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
        if files[0].exists() and not subject.is_saved and files[0].samefile(subject.source):
            raise GraphkilnError(f"{files[0]} is the model itself; choose another output")
        _write_program(subject, files[0])
    if json:
        print_json({"files": {str(file): file.stat().st_size for file in files}})
    else:
        typer.echo("Wrote " + ", ".join(f"{file} ({megabytes(file.stat().st_size)})" for file in files))


def _write_program(subject: Subject, path: Path) -> None:
    from graphkiln.runtime.system import runnable_cpus

    if subject.target != "cpu" or subject.cpu in (None, *runnable_cpus()):
        program = subject.compile()
        program.save(path)
        if program.fallbacks and subject.target == "cpu":
            interpreted = ", ".join(program.fallbacks)
            typer.echo(f"warning: NumPy interprets {interpreted}, so each load will compile again", err=True)
        return
    from graphkiln.recipes import OnnxRecipe
    from graphkiln.runtime.entries import Entry
    from graphkiln.runtime.saved import replacing
    from graphkiln.targets import cpu

    recipe = OnnxRecipe(subject.onnx_path, subject.shapes, options_for_any_cpu(subject))
    source = recipe.read()
    artifact = cpu.build_artifact(cpu.prepare_native(source.lower()), recipe.options)
    with replacing(path) as file:
        recipe.write(file, Entry(artifact, source.inputs))


def _write_library(subject: Subject, stem: Path) -> list[Path]:
    from graphkiln.frontends.onnx import read_model
    from graphkiln.runtime.saved import replacing
    from graphkiln.targets.cpu.library import build_library

    options = options_for_any_cpu(subject)
    stem = stem.with_suffix("") if stem.suffix in (".o", ".h") else stem
    files = build_library(read_model(subject.onnx_path, subject.shapes).lower(), options, stem.name)
    for extension, pieces in files.items():
        with replacing(f"{stem}{extension}") as file:
            file.writelines(pieces)
    return [Path(f"{stem}{extension}") for extension in files]


def options_for_any_cpu(subject: Subject) -> Options:
    """For code that is written out and not run, so this machine need not have the CPU."""
    from graphkiln.targets.cpu.machine import MACHINES

    if subject.target != "cpu":
        raise GraphkilnError(f"only the cpu target has machine code to write, and {subject.target} has none")
    if subject.cpu not in (None, *MACHINES):
        raise GraphkilnError(f"unknown CPU {subject.cpu!r}; choose from {', '.join(MACHINES)}")
    return subject.options
