"""The `graphkiln` command. A command imports NumPy and the compiler only once it runs, so help is quick."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import typer

from graphkiln.cli import run, vespa
from graphkiln.cli.habits import translate
from graphkiln.errors import GraphkilnError

app = typer.Typer(
    help="Compile ONNX models to native code, then run, check and time them.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(run.run)
app.add_typer(vespa.app, name="vespa")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(translate(sys.argv[1:] if arguments is None else arguments), prog_name="graphkiln")
    except (GraphkilnError, OSError) as error:
        typer.echo(f"error: {' '.join(str(error).split())}", err=True)
        sys.exit(1)
