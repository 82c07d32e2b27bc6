"""How commands print what they find."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

import typer


def print_json(report: Any) -> None:
    """NaN and infinity, which JSON lacks, become strings."""
    typer.echo(json.dumps(json.loads(json.dumps(report, default=str), parse_constant=str), indent=2))


def print_table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """Columns that line up; those numbered in `right` do so on the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (x.rjust(widths[i]) if i in right else x.ljust(widths[i]) for i, x in enumerate(row))
        typer.echo("  ".join(padded).rstrip())


def type_of(value: Any) -> str:
    if not hasattr(value, "dtype"):
        return type(value).__name__
    return f"{'string' if value.dtype.kind in 'OU' else value.dtype}{list(value.shape)}"


def describe_inputs(inputs: dict[str, Any]) -> str:
    shown = [f"{name} {type_of(value)}" for name, value in inputs.items()]
    return ", ".join(shown[:3] + ([f"and {len(shown) - 3} more"] if len(shown) > 3 else [])) or "none"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"
