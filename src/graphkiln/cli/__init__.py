"""The `graphkiln` command. A command imports NumPy and the compiler only once it runs, so help is quick."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from graphkiln.cli import (
    cache,
    compile,
    doctor,
    exec,
    generate,
    inspect,
    operators,
    perf,
    quantize,
    run,
    verify,
    vespa,
)
from graphkiln.cli.migraphx_spellings import translate
from graphkiln.cli.reports import print_line
from graphkiln.errors import GraphkilnError

app = typer.Typer(
    help="Compile ONNX models to native code, then run, check and time them.",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (inspect.inspect, run.run, verify.verify, perf.perf, compile.compile, quantize.quantize):
    app.command()(command)
app.command()(generate.generate)
app.command(context_settings=exec.SETTINGS)(exec.exec)
app.command()(operators.onnx)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")
app.add_typer(vespa.app, name="vespa")


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        typer.echo(f"graphkiln {version('graphkiln')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        words = translate(sys.argv[1:] if arguments is None else arguments)
        if words in ([], ["cache"], ["vespa"]):
            words.append("--help")
        sys.exit(app(words, prog_name="graphkiln", standalone_mode=False) or 0)
    except (GraphkilnError, OSError) as error:
        _fail(str(error), 1)
    except MemoryError:
        _fail("out of memory", 1)
    except typer.TyperException as error:
        _fail(f"{error.format_message()} (see --help)", 2)


def _fail(message: str, status: int) -> None:
    print_line(f"error: {' '.join(message.split())}", err=True)
    sys.exit(status)
