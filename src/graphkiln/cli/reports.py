"""How commands print what they find."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import typer

from graphkiln.support.text import first_few, printable, type_of


def print_line(text: str, *, err: bool = False) -> None:
    typer.echo(printable(text), err=err)


def print_lines(text: str) -> None:
    typer.echo("\n".join(map(printable, text.split("\n"))))


def print_written(*files: Path, err: bool = False) -> None:
    print_line("Wrote " + ", ".join(f"{file} ({megabytes(file.stat().st_size)})" for file in files), err=err)


def print_json(report: Any) -> None:
    """NaN and infinity, which JSON lacks, become strings."""
    typer.echo(json.dumps(json.loads(json.dumps(report, default=str), parse_constant=str), indent=2))


def print_table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """Columns that line up; those numbered in `right` do so on the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (x.rjust(widths[i]) if i in right else x.ljust(widths[i]) for i, x in enumerate(row))
        typer.echo("  ".join(padded).rstrip())


def describe_inputs(inputs: dict[str, Any]) -> str:
    return first_few([f"{name} {type_of(value)}" for name, value in inputs.items()], 3) or "none"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"
