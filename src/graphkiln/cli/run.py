"""`graphkiln run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.feeds import Feeds
from graphkiln.cli.reports import print_json, print_table, type_of
from graphkiln.cli.subject import Json, Subject, with_option_groups
from graphkiln.errors import GraphkilnError

_VALUES_SHOWN = 6


@with_option_groups
def run(
    subject: Subject,
    feeds: Feeds,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the outputs as .npz.")] = None,
    json: Json = False,
) -> None:
    """Run a model once, and show its outputs."""
    program = subject.compile()
    results = program.run(feeds.for_program(program))
    if output:
        write_arrays(output, results)
    if json:
        print_json({name: {"type": type_of(x), "first": _first(x)} for name, x in results.items()})
    else:
        print_table((name, type_of(x), _preview(x)) for name, x in results.items())


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """As `np.savez` does, but for any names: it takes "file" and "allow_pickle" as its own arguments."""
    import zipfile

    import numpy as np

    if others := [name for name, value in arrays.items() if not isinstance(value, np.ndarray)]:
        raise GraphkilnError(f"an .npz file holds only tensors, and {others[0]!r} is not one")
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype(str) if array.dtype == object else array)


def _first(value: Any) -> list[Any]:
    if hasattr(value, "flat"):
        return value.flat[:_VALUES_SHOWN].tolist()
    items = list(value.items() if isinstance(value, dict) else value or ())[:_VALUES_SHOWN]
    return [type_of(item) if hasattr(item, "flat") else item for item in items]


def _preview(value: Any) -> str:
    first = [f"{x:.5g}" if isinstance(x, float) else str(x) for x in _first(value)]
    count = value.size if hasattr(value, "flat") else len(value or ())
    return " ".join(first + ["..."] * (count > len(first)))
