"""`graphkiln run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.feeds import Feeds
from graphkiln.cli.reports import print_json, print_table
from graphkiln.cli.shared_options import Json, ModelOptions, with_option_groups
from graphkiln.support.text import type_of

_VALUES_SHOWN = 6


@with_option_groups
def run(
    model: ModelOptions,
    feeds: Feeds,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the outputs as .npz.")] = None,
    json: Json = False,
) -> None:
    """Run a model once, and show its outputs."""
    from graphkiln.diagnostics.outputs import write_arrays

    model.check_outputs(output)
    program = model.compile()
    results = program.run(feeds.for_program(program))
    if output:
        write_arrays(output, results)
    if json:
        print_json({name: {"type": type_of(x), "first": _first(x)} for name, x in results.items()})
    else:
        print_table((name, type_of(x), _preview(x)) for name, x in results.items())


def _first(value: Any) -> list[Any]:
    if hasattr(value, "flat"):
        return value.flat[:_VALUES_SHOWN].tolist()
    items = list(value.items() if isinstance(value, dict) else value or ())[:_VALUES_SHOWN]
    return [type_of(item) if hasattr(item, "flat") else item for item in items]


def _preview(value: Any) -> str:
    first = [f"{x:.5g}" if isinstance(x, float) else str(x) for x in _first(value)]
    count = value.size if hasattr(value, "flat") else len(value or ())
    return " ".join(first + ["..."] * (count > len(first)))
